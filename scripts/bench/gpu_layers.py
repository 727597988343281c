"""The GPU benchmark's tables of whole layers."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

from . import gpu_calls, gpu_chart, gpu_deep_gemm, gpu_peers
from .gpu_cells import Row, cells, shown
from .gpu_problems import (
    Batch,
    Expected,
    Weights,
    layer_floor,
    random_batches,
    random_layers,
)
from .gpu_quantized import FORMATS, QuantizedWeights
from .gpu_timing import microseconds
from .shapes import parse_shape
from .tables import print_header, print_row, print_table

Layer = Callable[[Batch], torch.Tensor]


def _checked_times(
    layers: dict[str, Layer], batches: list[Batch], tolerance: float = 0.01
) -> dict[str, float]:
    expected = Expected(batches[0])
    for name, layer in layers.items():
        expected.check(
            name, layer(batches[0]), tolerance if name in ("ours", "three ops") else 0.02
        )
    return {name: microseconds(layer, batches) for name, layer in layers.items()}


def _grouped_mm(batch: Batch) -> torch.Tensor:
    """It has no fast path for float16, so it reads the same bits as bfloat16."""
    if batch.x.dtype == torch.bfloat16:
        return gpu_peers.grouped_mm_layer(batch)
    weights = Weights(
        batch.weights.up_gate.view(torch.bfloat16), batch.weights.down.view(torch.bfloat16)
    )
    return gpu_peers.grouped_mm_layer(
        dataclasses.replace(batch, x=batch.x.view(torch.bfloat16), weights=weights)
    )


def layer(options: argparse.Namespace) -> None:
    """The fused layer and the three ops, from logits to output, beside the peers and the floor."""
    all_times = {}

    def row(name: str, tokens: int, batches: list[Batch]) -> Row:
        layers: dict[str, Layer] = {
            "ours": gpu_calls.fused_layer,
            "three ops": gpu_calls.three_ops,
            "grouped_mm": gpu_peers.grouped_mm_layer,
        }
        if gpu_deep_gemm.IS_INSTALLED and tokens >= gpu_deep_gemm.LEAST_TOKENS:
            layers["DeepGEMM"] = gpu_deep_gemm.deep_gemm_layer
        if options.dtype != "bfloat16":
            raise SystemExit("The peers take bfloat16 only. The sweep table times float16.")
        times = all_times[name, tokens] = _checked_times(layers, batches) | {
            "floor": layer_floor(batches)
        }
        ratios = [
            times["grouped_mm"] / times["ours"],
            times["grouped_mm"] / times["three ops"],
            times["ours"] / times["floor"],
        ]
        return [name, tokens, *shown(*map(times.get, columns))], ratios

    columns = ["ours", "three ops", "grouped_mm", "DeepGEMM", "floor"]
    ratios = ["grouped_mm ÷ ours", "grouped_mm ÷ three ops", "ours ÷ floor"]
    print_table([*columns, *ratios], (row(*cell) for cell in cells(options)))
    if options.chart:
        gpu_chart.draw(all_times, options.chart)


def sweep(options: argparse.Namespace) -> None:
    """The fused layer beside grouped_mm alone, for many sizes at once."""

    def row(name: str, tokens: int, batches: list[Batch]) -> Row:
        ours = _checked_times({"ours": gpu_calls.fused_layer}, batches)["ours"]
        theirs, floor = microseconds(_grouped_mm, batches), layer_floor(batches)
        return [name, tokens, *shown(ours, theirs, floor)], [theirs / ours, ours / floor]

    columns = ["ours", "grouped_mm", "floor", "grouped_mm ÷ ours", "ours ÷ floor"]
    print_table(columns, (row(*cell) for cell in cells(options)))


def sizes(options: argparse.Namespace) -> None:
    """The rate of shapes off the tile, as a share of the first shape's."""
    print_header("shape", "T", "ours", "share of the aligned rate")
    aligned_rates: dict[int, float] = {}
    for name, tokens, batches in cells(options):
        ours = _checked_times({"ours": gpu_calls.fused_layer}, batches)["ours"]
        rate = batches[0].weights.down.numel() / ours
        print_row(name, tokens, *shown(ours), rate / aligned_rates.setdefault(tokens, rate))


def quantised(options: argparse.Namespace) -> None:
    """The fused layer in each weight format, beside our own 16-bit layer."""
    times: dict[tuple[str, int], list[float]] = {}
    for name in [None, *FORMATS]:
        make = partial(QuantizedWeights.random_of, name) if name else None
        for shape, tokens, batches in cells(options, make):
            ours = _checked_times(
                {"ours": gpu_calls.fused_layer}, batches, 0.05 if name == "fp8" else 0.01
            )
            times.setdefault((shape, tokens), []).append(ours["ours"])
    for count in options.tokens:
        rows: list[Row] = [
            ([shape, tokens, *shown(plain, *others)], [plain / other for other in others])
            for (shape, tokens), (plain, *others) in times.items()
            if tokens == count
        ]
        print_table([options.dtype, *FORMATS, *(f"{name} ratio" for name in FORMATS)], rows)


def rounding(options: argparse.Namespace) -> None:
    """What FP8 activations do to a row when each token has all its weight on one expert."""
    print_header("shape", "T", "mean error", "worst row")
    for name, tokens, (batch, *_) in cells(options, partial(QuantizedWeights.random_of, "fp8")):
        batch = dataclasses.replace(batch, logits=1000 * batch.logits)
        rounded = gpu_calls.fused_layer(batch).float()
        # These kernels keep the activations' 16 bits.
        with mock.patch.dict(os.environ, FASTDEPLOY_MOE_CUDA_PATH="portable"):
            exact = gpu_calls.fused_layer(batch).float()
        errors = (rounded - exact).norm(dim=1) / exact.norm(dim=1)
        print_row(name, tokens, f"{errors.mean():.1%}", f"{errors.max():.1%}")


def share(options: argparse.Namespace) -> None:
    """One rank's eighth of the experts, beside a whole layer of that size with as many rows."""
    ranks = 8
    print_header("shape", "T", "share", "whole layer on T/8 tokens", "share ÷ whole")
    for name in options.shapes:
        shape = parse_shape(name)
        local = shape._replace(experts=shape.experts // ranks)
        layers = random_layers(local, partial(Weights.random, dtype=torch.bfloat16))
        expert_map = torch.arange(shape.experts, dtype=torch.int32, device="cuda")
        expert_map[local.experts :] = -1
        for tokens in options.tokens:
            ours = microseconds(
                partial(gpu_calls.fused_layer, expert_map=expert_map),
                random_batches(shape, tokens, layers, torch.bfloat16),
            )
            whole = microseconds(
                gpu_calls.fused_layer,
                random_batches(local, tokens // ranks, layers, torch.bfloat16),
            )
            print_row(name, tokens, *shown(ours, whole), ours / whole)
