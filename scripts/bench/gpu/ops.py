"""The GPU benchmark's tables of single ops."""

from __future__ import annotations

import argparse
import statistics
from functools import partial

import torch

import fastdeploy_moe as moe
from fastdeploy_moe.benchmark.cuda_timing import REPLAYS, microseconds
from fastdeploy_moe.benchmark.tables import print_header, print_row, print_table, shown
from fastdeploy_moe.benchmark.timing import Call, mean_seconds
from fastdeploy_moe.benchmark.workload import MOST_CALLS
from fastdeploy_moe.ops import router_logits

from ..functions import every_function
from ..shapes import parse_shape
from . import peers, runners
from .cells import H100, Cell, Row, cells

EAGER_CALLS = 100


def copies(options: argparse.Namespace) -> None:
    """Dispatch and reduce, beside the usual kernels."""

    def row(cell: Cell) -> Row:
        name, tokens, _, batches = cell
        dispatch = microseconds(runners.dispatch, batches)
        usual_dispatch = microseconds(peers.sorted_dispatch, batches)
        ours = [runners.dispatch(batch) for batch in batches]
        theirs = [peers.sorted_dispatch(batch) for batch in batches]
        # The weights are renormalised and the rows are copies, so the sum is the token again.
        torch.testing.assert_close(runners.reduce(ours[0]), batches[0].x)
        reduce = microseconds(runners.reduce, ours)
        usual_reduce = microseconds(peers.plain_reduce, theirs)
        floor = (1 + batches[0].top_k) * batches[0].x.nbytes / H100.bytes
        times = shown(dispatch, usual_dispatch, reduce, usual_reduce, floor)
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
    print_table(columns, map(row, cells(options)))


def logits(options: argparse.Namespace) -> None:
    """The router's float32 product, beside PyTorch's cast and matmul."""

    def row(name: str, tokens: int) -> Row:
        problem = parse_shape(name)
        hidden, experts = problem.hidden, problem.experts
        gates = torch.randn(MOST_CALLS, hidden, experts, device="cuda")
        inputs = [(torch.randn(tokens, hidden, device="cuda").bfloat16(), gate) for gate in gates]
        ours = microseconds(lambda pair: router_logits(*pair), inputs)
        theirs = microseconds(lambda pair: pair[0].float() @ pair[1], inputs)
        return [name, tokens, *shown(ours, theirs)], [theirs / ours]

    rows = (row(name, tokens) for name in options.shapes for tokens in options.tokens)
    print_table(["ours", "PyTorch", "ratio"], rows)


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
    for problem in map(parse_shape, options.shapes):
        experts, top_k = problem.experts, problem.top_k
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


def eager_microseconds(call: Call) -> float:
    """The median time of one call in a loop: the host's or the GPU's, whichever is slower."""
    times = [mean_seconds(call, EAGER_CALLS, torch.cuda.synchronize) for _ in range(REPLAYS)]
    return statistics.median(times) * 1e6


def calls(options: argparse.Namespace) -> None:
    """Every function on one input, in a CUDA graph and called eagerly from PyTorch and CuPy."""
    import cupy

    def print_times(label: str, call: Call, from_cupy: Call | None = None) -> None:
        graph, eager = (
            microseconds(lambda each: each(), [call] * MOST_CALLS),
            eager_microseconds(call),
        )
        print_row(label, *shown(graph, eager, eager_microseconds(from_cupy) if from_cupy else None))

    for name, tokens, _, (batch, *_) in cells(options):
        print_header(f"{name}, T = {tokens}", "graph", "PyTorch", "CuPy")
        up_gate, down = peers.matrices(batch)
        functions = every_function(batch.x, batch.gate_weight, up_gate, down, batch.top_k)
        for label, (function, inputs) in functions.items():
            from_cupy = partial(function, *map(cupy.from_dlpack, inputs))
            print_times(f"`{label}`", partial(function, *inputs), from_cupy)
        print_times("grouped_mm layer", partial(peers.grouped_mm_layer, batch))


def low_latency(options: argparse.Namespace) -> None:
    """The FFN on T rows an expert, packed and in the low-latency layout with room for 8 T."""

    def row(cell: Cell) -> Row:
        experts, problem, used = cell.batches[0].experts, cell.workload.problem, cell.tokens
        padded = torch.randn(problem.experts, 8 * used, problem.hidden, device="cuda").to(
            cell.batches[0].x
        )
        counts = torch.full([problem.experts], used, dtype=torch.int32, device="cuda")
        packed, sums = padded[:, :used].reshape(-1, problem.hidden), counts.cumsum(0)
        ffn = partial(moe.moe_expert_ffn, up_gate_proj_weight=experts)
        with_gaps = partial(ffn, used_in_ep_low_latency=True, estimate_total_token_nums=len(packed))
        torch.testing.assert_close(
            with_gaps(padded, counts)[:, :used].flatten(0, 1), ffn(packed, sums)
        )
        times = (
            microseconds(lambda rows: with_gaps(rows, counts), [padded] * 2),
            microseconds(lambda rows: ffn(rows, sums), [packed] * 2),
        )
        return [cell.name, used, *shown(*times)], [times[0] / times[1]]

    for weights in options.formats or [None]:
        print_table(["low-latency", "packed", "ratio"], map(row, cells(options, weights)))
