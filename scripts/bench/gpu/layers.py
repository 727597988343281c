"""The GPU benchmark's tables of whole layers."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

from fastdeploy_moe.benchmark.cuda_timing import microseconds
from fastdeploy_moe.benchmark.tables import print_header, print_row, print_table, shown
from fastdeploy_moe.benchmark.workload import Batch, Workload

from . import chart, deep_gemm, peers
from .cells import GPU, Cell, Row, cells, problem_of
from .runners import fused_layer, three_ops

PEER_TOLERANCE = 0.02
FP8_PEER_TOLERANCE = 0.06


def _print_each_format(
    options: argparse.Namespace, columns: list[str], row: Callable[[Cell], Row], with_shared: bool
) -> None:
    for weights in options.formats or [None]:
        rows = map(row, cells(options, weights, with_shared=with_shared))
        print_table([weights or options.dtype, *columns], rows)


def block(options: argparse.Namespace) -> None:
    """moe_block from x to output, with a float32 router and the shared expert, beside the floor."""

    def row(cell: Cell) -> Row:
        ours, floor = cell.checked_time("ours", Batch.block), cell.floor(with_router=True)
        return [cell.name, cell.tokens, *shown(ours, floor, ours - floor)], [ours / floor]

    _print_each_format(options, ["floor", "over the floor", "ours ÷ floor"], row, with_shared=True)


def invariant(options: argparse.Namespace) -> None:
    """What batch_invariant costs moe_block."""

    def row(cell: Cell) -> Row:
        usual = microseconds(Batch.block, cell.batches)
        fixed = cell.checked_time("batch_invariant", partial(Batch.block, batch_invariant=True))
        return [cell.name, cell.tokens, *shown(usual, fixed, fixed - usual)], [fixed / usual]

    _print_each_format(options, ["batch_invariant", "difference", "ratio"], row, with_shared=True)


def routed(options: argparse.Namespace) -> None:
    """The fused layer alone, from logits to output, beside the floor."""

    def row(cell: Cell) -> Row:
        ours, floor = cell.checked_time("ours", fused_layer), cell.floor()
        return [cell.name, cell.tokens, *shown(ours, floor)], [ours / floor]

    _print_each_format(options, ["floor", "ours ÷ floor"], row, with_shared=False)


def layer(options: argparse.Namespace) -> None:
    """The fused layer and the three ops, from logits to output, beside the peers and the floor."""
    if options.dtype != "bfloat16":
        raise SystemExit("The peers take bfloat16 only. The sweep table times float16.")
    all_times = {}

    def row(cell: Cell) -> Row:
        times = all_times[cell.name, cell.tokens] = {
            "ours": cell.checked_time("ours", fused_layer),
            "three ops": cell.checked_time("three ops", three_ops),
            "grouped_mm": cell.checked_time("grouped_mm", peers.grouped_mm_layer, PEER_TOLERANCE),
            "floor": cell.floor(),
        }
        if deep_gemm.IS_INSTALLED and cell.tokens >= deep_gemm.LEAST_TOKENS:
            theirs = deep_gemm.layer(cell.batches)
            times["DeepGEMM"] = cell.checked_time("DeepGEMM", theirs, PEER_TOLERANCE)
        ratios = [
            times["grouped_mm"] / times["ours"],
            times["grouped_mm"] / times["three ops"],
            times["ours"] / times["floor"],
        ]
        return [cell.name, cell.tokens, *shown(*map(times.get, columns))], ratios

    columns = ["ours", "three ops", "grouped_mm", "DeepGEMM", "floor"]
    ratios = ["grouped_mm ÷ ours", "grouped_mm ÷ three ops", "ours ÷ floor"]
    print_table([*columns, *ratios], map(row, cells(options)))
    if options.chart:
        chart.draw(all_times, options.chart)


def sweep(options: argparse.Namespace) -> None:
    """The fused layer beside grouped_mm alone, for many sizes at once."""

    def row(cell: Cell) -> Row:
        ours, floor = cell.checked_time("ours", fused_layer), cell.floor()
        theirs = microseconds(peers.grouped_mm_layer, cell.batches)
        return [cell.name, cell.tokens, *shown(ours, theirs, floor)], [theirs / ours, ours / floor]

    columns = ["ours", "grouped_mm", "floor", "grouped_mm ÷ ours", "ours ÷ floor"]
    print_table(columns, map(row, cells(options)))


def sizes(options: argparse.Namespace) -> None:
    """The rate of shapes off the tile, as a fraction of the first shape's."""
    print_header("shape", "T", "ours", "fraction of the aligned rate")
    aligned_rates: dict[int, float] = {}
    for cell in cells(options):
        ours = cell.checked_time("ours", fused_layer)
        rate = cell.batches[0].experts.down_proj_weight.numel() / ours
        aligned = aligned_rates.setdefault(cell.tokens, rate)
        print_row(cell.name, cell.tokens, *shown(ours), rate / aligned)


def quantised(options: argparse.Namespace) -> None:
    """The fused layer in each weight format, beside our own 16-bit layer."""
    formats = options.formats or ["int8", "int4", "int4-g128", "fp8"]
    times: dict[tuple[str, int], list[float]] = {}
    for weights in [None, *formats]:
        for cell in cells(options, weights):
            ours = cell.checked_time(weights or options.dtype, fused_layer)
            times.setdefault((cell.name, cell.tokens), []).append(ours)
    for count in options.tokens:
        rows: list[Row] = [
            ([shape, tokens, *shown(plain, *others)], [plain / other for other in others])
            for (shape, tokens), (plain, *others) in times.items()
            if tokens == count
        ]
        print_table([options.dtype, *formats, *(f"{name} ratio" for name in formats)], rows)


def fp8(options: argparse.Namespace) -> None:
    """The fused layer in block_wise_fp8, beside DeepGEMM's and the floor."""
    if not deep_gemm.IS_INSTALLED or options.dtype != "bfloat16":
        raise SystemExit("This table needs sgl-deep-gemm, which takes bfloat16 only.")

    def row(cell: Cell) -> Row:
        ours = cell.checked_time("ours", fused_layer)
        theirs = cell.checked_time("DeepGEMM", deep_gemm.fp8_layer, FP8_PEER_TOLERANCE)
        return [cell.name, cell.tokens, *shown(ours, theirs, cell.floor())], [theirs / ours]

    print_table(["ours", "DeepGEMM", "floor", "DeepGEMM ÷ ours"], map(row, cells(options, "fp8")))


def rounding(options: argparse.Namespace) -> None:
    """What FP8 activations do to a row when each token has all its weight on one expert."""
    print_header("shape", "T", "mean error", "worst row")
    for name, tokens, _, (batch, *_) in cells(options, "fp8"):
        batch = dataclasses.replace(batch, logits=1000 * batch.logits)
        rounded = fused_layer(batch).float()
        # These kernels keep the activations' 16 bits.
        with mock.patch.dict(os.environ, FASTDEPLOY_MOE_CUDA_PATH="portable"):
            exact = fused_layer(batch).float()
        errors = (rounded - exact).norm(dim=1) / exact.norm(dim=1)
        print_row(name, tokens, f"{errors.mean():.1%}", f"{errors.max():.1%}")


def shard(options: argparse.Namespace) -> None:
    """One rank's eighth of the experts, beside a whole layer of that size with as many rows."""
    ranks = 8
    print_header("shape", "T", "shard", "whole layer on T/8 tokens", "shard ÷ whole")
    for name in options.shapes:
        problem = problem_of(name, options)
        local = Workload(GPU, problem.but(experts=problem.experts // ranks))
        expert_map = torch.arange(problem.experts, dtype=torch.int32, device="cuda")
        expert_map[local.problem.experts :] = -1
        for tokens in options.tokens:
            batches = [
                dataclasses.replace(
                    batch, logits=torch.randn(tokens, problem.experts, device="cuda")
                )
                for batch in local.batches(tokens)
            ]
            ours = microseconds(partial(fused_layer, expert_map=expert_map), batches)
            whole = microseconds(fused_layer, local.batches(tokens // ranks))
            print_row(name, tokens, *shown(ours, whole), ours / whole)
