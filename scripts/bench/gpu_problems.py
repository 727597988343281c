"""Random layers and batches on the GPU, their floors, and a check of results against float32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .shapes import LayerShape

# What an H100 80GB HBM3 reads, and sustains in cuBLAS.
BYTES_PER_MICROSECOND = 3.2e6
FLOPS_PER_MICROSECOND = 705e6

MOST_CALLS = 16
WEIGHT_BYTES_TO_ROTATE = 800 << 20
CHECKED_TOKENS = 4


@dataclass(frozen=True)
class Weights:
    up_gate: torch.Tensor
    down: torch.Tensor

    @staticmethod
    def random(shape: LayerShape, dtype: torch.dtype) -> Weights:
        def matrices(inputs: int, outputs: int) -> torch.Tensor:
            empty = torch.empty(shape.experts, inputs, outputs, dtype=dtype, device="cuda")
            return empty.normal_(std=inputs**-0.5)

        return Weights(matrices(shape.hidden, 2 * shape.width), matrices(shape.width, shape.hidden))

    def options(self) -> dict[str, Any]:
        return {}

    def of_expert(self, expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.up_gate[expert].float(), self.down[expert].float()


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    logits: torch.Tensor
    top_k: int
    weights: Weights


def random_layers(shape: LayerShape, make: Callable[[LayerShape], Weights]) -> list[Weights]:
    """Enough layers that no call finds its weights in the cache."""
    torch.manual_seed(0)  # no batch's seed, or a token would be a copy of a row of the weights
    first = make(shape)
    copies = min(
        MOST_CALLS, -(-WEIGHT_BYTES_TO_ROTATE // (first.up_gate.nbytes + first.down.nbytes))
    )
    return [first, *(make(shape) for _ in range(copies - 1))]


def random_batches(
    shape: LayerShape, tokens: int, layers: list[Weights], dtype: torch.dtype, skew: float = 0.0
) -> list[Batch]:
    """`skew` is the spread of a preference for some experts that all tokens share."""
    torch.manual_seed(tokens)
    calls = max(2, min(MOST_CALLS, 32768 // tokens))
    return [
        Batch(
            torch.randn(tokens, shape.hidden, dtype=dtype, device="cuda"),
            torch.randn(tokens, shape.experts, device="cuda")
            + skew * torch.randn(shape.experts, device="cuda"),
            shape.top_k,
            layers[call % len(layers)],
        )
        for call in range(calls)
    ]


def layer_floor(batches: list[Batch]) -> float:
    """The longer of moving the experts that were hit, the input and the output, and the math."""
    first = batches[0]
    experts = first.logits.shape[1]
    hit = sum(b.logits.topk(b.top_k).indices.unique().numel() for b in batches) / len(batches)
    expert_bytes = (first.weights.up_gate.nbytes + first.weights.down.nbytes) / experts
    expert_flops = 2 * sum(matrix.numel() for matrix in first.weights.of_expert(0))
    return float(
        max(
            (hit * expert_bytes + 2 * first.x.nbytes) / BYTES_PER_MICROSECOND,
            len(first.x) * first.top_k * expert_flops / FLOPS_PER_MICROSECOND,
        )
    )


def copy_floor(batch: Batch) -> float:
    """Of dispatch or reduce: each token once, and each of its k rows once."""
    return float((1 + batch.top_k) * batch.x.nbytes / BYTES_PER_MICROSECOND)


class Expected:
    """The layer's output for a few tokens from all over the batch, computed in float32."""

    def __init__(self, batch: Batch) -> None:
        self.tokens = torch.linspace(0, len(batch.x) - 1, CHECKED_TOKENS).long().unique().cuda()
        logits, ids = batch.logits[self.tokens].topk(batch.top_k)
        x = batch.x[self.tokens].float()
        self.rows = torch.zeros_like(x)
        for token, (experts, weights) in enumerate(
            zip(ids.tolist(), logits.softmax(1), strict=True)
        ):
            for expert, weight in zip(experts, weights, strict=True):
                up_gate, down = batch.weights.of_expert(expert)
                gate, up = (x[token] @ up_gate).chunk(2)
                self.rows[token] += weight * ((torch.nn.functional.silu(gate) * up) @ down)

    def check(self, name: str, output: torch.Tensor, tolerance: float = 0.01) -> None:
        errors = (output[self.tokens].float() - self.rows).norm(dim=1) / self.rows.norm(dim=1)
        if not errors.max() <= tolerance:
            raise RuntimeError(f"{name} is wrong: a row is off by {errors.max():.2%}")
