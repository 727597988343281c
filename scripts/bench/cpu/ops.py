"""Tables about single ops, which are timed in this process."""

from __future__ import annotations

import argparse
import ctypes
import re
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fastdeploy_moe as moe
from fastdeploy_moe.benchmark.tables import print_header, print_row
from fastdeploy_moe.benchmark.timing import Call, median_seconds
from fastdeploy_moe.testing import Problem

from ..shapes import parse_shape
from .inputs import batch_of, weights_of
from .runners import fused, three_ops

TINY = Problem(hidden=64, width=32, experts=4, top_k=2)


def separate_ops(shape: Problem, tokens: int) -> tuple[dict[str, Call], tuple[Any, ...]]:
    """The calls that multiply no matrices, and dispatch's outputs."""
    batch = batch_of(shape, tokens)
    x, logits = batch.x.paddle(), batch.logits.paddle()
    dispatch = partial(moe.moe_expert_dispatch, x, logits, None, None, shape.top_k)
    outputs = rows, _, row_map, weights, ids, _ = dispatch()
    calls: dict[str, Call] = {
        "moe_route": partial(moe.moe_route, logits, shape.top_k),
        "moe_expert_dispatch": dispatch,
        "moe_expert_reduce": partial(moe.moe_expert_reduce, rows, weights, row_map, ids),
        "moe_align_block_size": partial(moe.moe_align_block_size, ids, shape.experts, 16),
    }
    return calls, outputs


def overhead(_options: argparse.Namespace) -> None:
    """One token through a tiny layer, against an empty Paddle custom op."""
    import paddle
    from paddle.utils import cpp_extension

    calls, (rows, sums, *_) = separate_ops(TINY, 1)
    layer: Any = moe.FusedMoE(TINY.hidden, TINY.width, TINY.experts, TINY.top_k)
    layer.eval()
    matrices = layer.up_gate_proj_weight, layer.down_proj_weight
    x = rows[:1]
    ids, weights = layer.route(x)
    with tempfile.TemporaryDirectory() as folder, paddle.no_grad():
        source = str(Path(__file__).with_name("empty_op.cc"))
        cpp_extension.load("empty_op", [source], build_directory=folder)
        paddle.jit.save(
            layer, f"{folder}/layer", [paddle.static.InputSpec([-1, TINY.hidden], x.dtype)]
        )
        config = paddle.inference.Config(folder, "layer")
        config.disable_glog_info()
        predictor = paddle.inference.create_predictor(config)
        calls |= {
            "moe_expert_ffn": partial(moe.moe_expert_ffn, rows, sums, *matrices),
            "moe_experts": partial(moe.moe_experts, x, ids, weights, *matrices),
            "layer, eager": partial(layer, x),
            "layer, paddle.jit.load": partial(paddle.jit.load(f"{folder}/layer"), x),
            "layer, paddle.inference": partial(predictor.run, [x]),
        }
        seconds = median_seconds(
            {"empty op": partial(paddle._C_ops._run_custom_op, "empty_op", x)} | calls
        )
    print_header("call", "µs", "against the empty op")
    for name, value in seconds.items():
        print_row(name, value * 1e6, value / seconds["empty op"])


def small_ops(options: argparse.Namespace) -> None:
    """The ops that multiply no matrices. GB/s counts each input and output row once."""
    names = [
        "route, µs",
        "dispatch, µs",
        "reduce, µs",
        "align, µs",
        "dispatch, GB/s",
        "reduce, GB/s",
    ]
    print_header("shape", "T", *names)
    for name in options.shapes:
        shape = parse_shape(name)
        for tokens in options.tokens:
            seconds = median_seconds(separate_ops(shape, tokens)[0])
            gigabytes = 2 * tokens * (shape.top_k + 1) * shape.hidden / 1e9
            rates = [gigabytes / seconds[f"moe_expert_{op}"] for op in ("dispatch", "reduce")]
            print_row(
                name, tokens, *(f"{s * 1e6:.1f}" for s in seconds.values()), *map(round, rates)
            )


def faults(options: argparse.Namespace) -> None:
    """The pages that a steady call faults in."""
    warm_up, calls = 2, 4
    print_header("shape", "T", "three ops", "moe_experts")
    for name in options.shapes:
        shape = parse_shape(name, layout=options.layout)
        runners = [runner(weights_of(shape)) for runner in (three_ops, fused)]
        for tokens in options.tokens:
            counts = []
            for runner in runners:
                call, totals = runner(batch_of(shape, tokens)), []
                for _ in range(warm_up + calls):
                    call()
                    totals.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
                counts.append((totals[-1] - totals[warm_up - 1]) / calls)
            print_row(name, tokens, *counts)


def peak_extra_bytes(call: Callable[[], Any]) -> int:
    def resident(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


def growth(options: argparse.Namespace) -> None:
    """Time, and memory beyond weights, input and output, of moe_experts as T grows."""
    print_header("shape", "T", "µs a token", "MiB", "2·T·k·(H+I) + 16 MiB")
    for name in options.shapes:
        shape = parse_shape(name, layout=options.layout)
        hidden, width, top_k = shape.hidden, shape.width, shape.top_k
        runner = fused(weights_of(shape))
        for tokens in options.tokens:
            call = runner(batch_of(shape, tokens))
            extra = peak_extra_bytes(call) - 2 * tokens * hidden
            start = time.perf_counter()
            call()
            each = (time.perf_counter() - start) / tokens
            limit = 2 * tokens * top_k * (hidden + width) / 2**20 + 16
            print_row(name, tokens, each * 1e6, round(extra / 2**20), round(limit))
