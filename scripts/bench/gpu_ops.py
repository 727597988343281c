"""The GPU benchmark's tables of single ops."""

from __future__ import annotations

import argparse
from functools import partial

import torch

import fastdeploy_moe as moe
from fastdeploy_moe.ops import router_logits

from . import gpu_calls, gpu_peers
from .functions import every_function
from .gpu_cells import Row, cells, shown
from .gpu_problems import (
    MOST_CALLS,
    Batch,
    copy_floor,
)
from .gpu_timing import eager_microseconds, microseconds
from .shapes import parse_shape
from .tables import print_header, print_row, print_table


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
        times = shown(dispatch, usual_dispatch, reduce, usual_reduce, copy_floor(batches[0]))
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
    print_table(columns, (row(*cell) for cell in cells(options)))


def logits(options: argparse.Namespace) -> None:
    """The router's float32 product, beside PyTorch's cast and matmul."""

    def row(name: str, tokens: int) -> Row:
        hidden, _, experts, _ = parse_shape(name)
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


def calls(options: argparse.Namespace) -> None:
    """Every function on one input, in a CUDA graph and called eagerly from PyTorch and CuPy."""
    import cupy
    import ml_dtypes  # noqa: F401  (CuPy needs it for bfloat16)

    for name, tokens, (batch, *_) in cells(options):
        print_header(f"{name}, T = {tokens}", "graph", "PyTorch", "CuPy")
        x, weights = batch.x, batch.weights
        gate = torch.randn(x.shape[1], len(weights.down), device="cuda") * x.shape[1] ** -0.5
        functions = every_function(x, gate, weights.up_gate, weights.down, batch.top_k)
        for label, (function, inputs) in functions.items():
            call = partial(function, *inputs)
            times = shown(
                microseconds(lambda each: each(), [call] * MOST_CALLS),
                eager_microseconds(call),
                eager_microseconds(partial(function, *map(cupy.from_dlpack, inputs))),
            )
            print_row(f"`{label}`", *times)
        peer = partial(gpu_peers.grouped_mm_layer, batch)
        times = shown(
            microseconds(lambda each: each(), [peer] * MOST_CALLS), eager_microseconds(peer), None
        )
        print_row("grouped_mm layer", *times)
