"""Granite's perplexity on some texts, in transformers, with its experts in each format."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from fastdeploy_moe import ExpertWeights, moe_experts, quantize_experts
from fastdeploy_moe.formats import BLOCK_FP8, FORMATS, FP8_BLOCK, UNQUANTIZED, WeightFormat

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS_A_TEXT = 768

Tensor = Any
Forward = Callable[[Tensor, Tensor, Tensor], Tensor]  # of transformers' module of experts


def on_the_kernels(plain: ExpertWeights, record: WeightFormat) -> Forward:
    experts = quantize_experts(plain, **record.keywords) if record.is_quantized else plain
    return lambda x, ids, weights: moe_experts(x, ids, weights.float(), experts)


def with_fp8_activations(plain: ExpertWeights) -> Forward:
    """Emulates in float32 how Hopper runs long batches: each GEMM's inputs are rounded to FP8."""
    fp8 = quantize_experts(plain, BLOCK_FP8.quant_method)

    def project(rows: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        groups = rows.float().unflatten(1, (-1, FP8_BLOCK))
        steps = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 448
        rounded = (groups / steps).to(weight.dtype).float() * steps
        blocks = weight.float().view(len(scale), FP8_BLOCK, -1, FP8_BLOCK) * scale[:, None, :, None]
        return rounded.flatten(1) @ blocks.view(weight.shape).T

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        output = torch.zeros(x.shape)
        for e in ids.unique():
            tokens, slots = torch.where(ids == e)
            first = project(x[tokens], fp8.up_gate_proj_weight[e], fp8.up_gate_proj_scale[e])  # type: ignore[index]
            gate, up = first.chunk(2, 1)
            hidden = torch.nn.functional.silu(gate) * up
            second = project(hidden, fp8.down_proj_weight[e], fp8.down_proj_scale[e])  # type: ignore[index]
            output.index_add_(0, tokens, second * weights[tokens, slots, None])
        return output.to(x.dtype)

    return forward


class Scorer:
    """Prints each variant's perplexity, and how far its predictions are from bfloat16's."""

    def __init__(self, texts: list[str]) -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        encode = transformers.AutoTokenizer.from_pretrained(MODEL).encode
        passages = [encode(text[len(text) // 2 :])[: TOKENS_A_TEXT + 1] for text in texts]
        self._tokens = torch.tensor(passages)
        self._base, self._base_losses = self._run(
            functools.partial(on_the_kernels, record=UNQUANTIZED)
        )
        print(f"bfloat16: {self._base_losses.mean().exp():.3f}, by text {self._base_losses.exp()}")

    def score(self, label: str, variant: Callable[[ExpertWeights], Forward]) -> None:
        predictions, losses = self._run(variant)
        pairs = zip(self._base, predictions, strict=True)
        divergence = torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs]).mean()
        changes = losses - self._base_losses
        by_text = " ".join(f"{change:+.1%}" for change in changes.expm1())
        print(
            f"{label}: {losses.mean().exp():.3f} ({changes.mean().expm1():+.2%}), "
            f"KL divergence {divergence:.4f}, by text {by_text}",
            flush=True,
        )

    @torch.no_grad()
    def _run(self, variant: Callable[[ExpertWeights], Forward]) -> tuple[list[Tensor], Tensor]:
        for layer in self._model.model.layers:
            module = layer.block_sparse_moe.experts
            plain = ExpertWeights(module.gate_up_proj.data, module.down_proj.data, layout="nk")
            module.forward = variant(plain)
        predictions, losses = [], []
        for tokens in self._tokens:
            logits = self._model(tokens[None, :-1], use_cache=False).logits[0]
            predictions.append(logits.float().log_softmax(-1))
            losses.append(torch.nn.functional.nll_loss(predictions[-1], tokens[1:]))
        return predictions, torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="each is scored from its middle on")
    parser.add_argument("--only", nargs="+", default=[""], help="formats whose names end like this")
    options = parser.parse_args()

    variants: dict[str, Callable[[ExpertWeights], Forward]] = {
        str(record): functools.partial(on_the_kernels, record=record)
        for record in FORMATS
        if record.is_quantized
    }
    variants[f"{BLOCK_FP8}, FP8 activations"] = with_fp8_activations
    scorer = Scorer([path.read_text("utf-8") for path in options.texts])
    for label, variant in variants.items():
        if label.endswith(tuple(options.only)):
            scorer.score(label, variant)


if __name__ == "__main__":
    main()
