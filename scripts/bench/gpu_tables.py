"""The GPU benchmark's tables. Times are in microseconds; a ratio is the other's time over ours."""

from __future__ import annotations

import argparse
import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fastdeploy_moe as moe

from . import gpu_calls, gpu_chart, gpu_deep_gemm, gpu_peers
from .functions import every_function
from .gpu_problems import (
    MOST_CALLS,
    Batch,
    Expected,
    Weights,
    copy_floor,
    layer_floor,
    random_batches,
    random_layers,
)
from .gpu_quantized import FORMATS, QuantizedWeights
from .gpu_timing import eager_microseconds, microseconds
from .shapes import LayerShape, parse_shape
from .tables import print_header, print_row, print_table

Row = tuple[list[object], list[float]]
Layer = Callable[[Batch], torch.Tensor]


def _shown(*times: float | None) -> list[str]:
    return ["" if t is None else f"{t:.1f}" if t < 1000 else f"{t:.0f}" for t in times]


def _cells(
    options: argparse.Namespace, make: Callable[[LayerShape], Weights] | None = None
) -> Iterator[tuple[str, int, list[Batch]]]:
    dtype = getattr(torch, options.dtype)
    for name in options.shapes:
        shape = parse_shape(name)
        layers = random_layers(shape, make or partial(Weights.random, dtype=dtype))
        for tokens in options.tokens:
            yield name, tokens, random_batches(shape, tokens, layers, dtype, options.skew)
        del layers
        gpu_deep_gemm.transposed.cache_clear()
        torch.cuda.empty_cache()
        time.sleep(0.1)  # while the driver clears what was freed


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
        return [name, tokens, *_shown(*map(times.get, columns))], ratios

    columns = ["ours", "three ops", "grouped_mm", "DeepGEMM", "floor"]
    ratios = ["grouped_mm ÷ ours", "grouped_mm ÷ three ops", "ours ÷ floor"]
    print_table([*columns, *ratios], (row(*cell) for cell in _cells(options)))
    if options.chart:
        gpu_chart.draw(all_times, options.chart)


def sweep(options: argparse.Namespace) -> None:
    """The fused layer beside grouped_mm alone, for many sizes at once."""

    def row(name: str, tokens: int, batches: list[Batch]) -> Row:
        ours = _checked_times({"ours": gpu_calls.fused_layer}, batches)["ours"]
        theirs, floor = microseconds(_grouped_mm, batches), layer_floor(batches)
        return [name, tokens, *_shown(ours, theirs, floor)], [theirs / ours, ours / floor]

    columns = ["ours", "grouped_mm", "floor", "grouped_mm ÷ ours", "ours ÷ floor"]
    print_table(columns, (row(*cell) for cell in _cells(options)))


def copies(options: argparse.Namespace) -> None:
    """Dispatch and reduce, beside the usual kernels."""

    def row(name: str, tokens: int, batches: list[Batch]) -> Row:
        dispatch = microseconds(gpu_calls.dispatch, batches)
        usual_dispatch = microseconds(gpu_peers.sorted_dispatch, batches)
        ours = [gpu_calls.dispatch(batch) for batch in batches]
        theirs = [gpu_peers.sorted_dispatch(batch) for batch in batches]
        # The weights are renormalised and the rows are copies, so the sum is the token again.
        torch.testing.assert_close(gpu_calls.reduce(ours[0]), batches[0].x)
        reduce = microseconds(gpu_calls.reduce, ours)
        usual_reduce = microseconds(gpu_peers.plain_reduce, theirs)
        times = _shown(dispatch, usual_dispatch, reduce, usual_reduce, copy_floor(batches[0]))
        return [name, tokens, *times], [usual_dispatch / dispatch, usual_reduce / reduce]

    columns = [
        "dispatch",
        "sorted dispatch",
        "reduce",
        "plain reduce",
        "floor",
        "dispatch ratio",
        "reduce ratio",
    ]
    print_table(columns, (row(*cell) for cell in _cells(options)))


def sizes(options: argparse.Namespace) -> None:
    """The rate of shapes off the tile, as a share of the first shape's."""
    print_header("shape", "T", "ours", "share of the aligned rate")
    aligned_rates: dict[int, float] = {}
    for name, tokens, batches in _cells(options):
        ours = _checked_times({"ours": gpu_calls.fused_layer}, batches)["ours"]
        rate = batches[0].weights.down.numel() / ours
        print_row(name, tokens, *_shown(ours), rate / aligned_rates.setdefault(tokens, rate))


def quantised(options: argparse.Namespace) -> None:
    """The fused layer in each weight format, beside our own 16-bit layer."""
    times: dict[tuple[str, int], list[float]] = {}
    for name in [None, *FORMATS]:
        make = partial(QuantizedWeights.random_of, name) if name else None
        for shape, tokens, batches in _cells(options, make):
            ours = _checked_times(
                {"ours": gpu_calls.fused_layer}, batches, 0.05 if name == "fp8" else 0.01
            )
            times.setdefault((shape, tokens), []).append(ours["ours"])
    for count in options.tokens:
        rows: list[Row] = [
            ([shape, tokens, *_shown(plain, *others)], [plain / other for other in others])
            for (shape, tokens), (plain, *others) in times.items()
            if tokens == count
        ]
        print_table([options.dtype, *FORMATS, *(f"{name} ratio" for name in FORMATS)], rows)


def routing(options: argparse.Namespace) -> None:
    """Softmax and group-limited routing, and moe_align_block_size."""
    print_header(
        "E",
        "k",
        "T",
        "softmax",
        "sigmoid, bias, 4 of 8 groups",
        "its share of softmax",
        "align to 128",
    )
    for _, _, experts, top_k in map(parse_shape, options.shapes):
        softmax = partial(moe.moe_route, top_k=top_k)
        bias = torch.randn(experts, device="cuda") / 10
        limited = partial(
            softmax,
            scoring="sigmoid",
            correction_bias=bias,
            n_group=8,
            topk_group=4,
            renormalize=True,
            routed_scaling_factor=2.5,
        )
        align = partial(moe.moe_align_block_size, num_experts=experts, block_size=128)
        for tokens in options.tokens:
            logits = list(torch.randn(16, tokens, experts, device="cuda"))
            plain, grouped = microseconds(softmax, logits), microseconds(limited, logits)
            aligned = microseconds(align, [softmax(each)[0] for each in logits])
            print_row(experts, top_k, tokens, plain, grouped, grouped / plain, aligned)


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
            print_row(name, tokens, *_shown(ours, whole), ours / whole)


def calls(options: argparse.Namespace) -> None:
    """Every function on one input, in a CUDA graph and called eagerly from PyTorch and CuPy."""
    import cupy
    import ml_dtypes  # noqa: F401  (CuPy needs it for bfloat16)

    for name, tokens, (batch, *_) in _cells(options):
        print_header(f"{name}, T = {tokens}", "graph", "PyTorch", "CuPy")
        x, weights = batch.x, batch.weights
        gate = torch.randn(x.shape[1], len(weights.down), device="cuda") * x.shape[1] ** -0.5
        functions = every_function(x, gate, weights.up_gate, weights.down, batch.top_k)
        for label, (function, inputs) in functions.items():
            call = partial(function, *inputs)
            times = _shown(
                microseconds(lambda each: each(), [call] * MOST_CALLS),
                eager_microseconds(call),
                eager_microseconds(partial(function, *map(cupy.from_dlpack, inputs))),
            )
            print_row(f"`{label}`", *times)
        peer = partial(gpu_peers.grouped_mm_layer, batch)
        times = _shown(
            microseconds(lambda each: each(), [peer] * MOST_CALLS), eager_microseconds(peer), None
        )
        print_row("grouped_mm layer", *times)
