"""Tables that check whole layers and time them against one another, in turns."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .cpu_problems import Batch, Contender, Layer
from .cpu_worker import ENVIRONMENT, Worker, batch_count
from .shapes import LayerShape, parse_shape
from .tables import print_table

TURNS = 5
# PyTorch's loop, which sums in 16 bits, comes close to this.
LARGEST_ERROR = 0.02

AVX2_ONLY = {
    "FASTDEPLOY_MOE_CPU_PATH": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass
class Cell:
    name: str
    shape: LayerShape
    tokens: int
    experts_hit: float
    seconds: dict[str, float]


def check(name: str, layer: Layer, batch: Batch, rows: list[list[float]]) -> None:
    from fastdeploy_moe import reference

    inputs = (array[: len(rows)] for array in (batch.x, batch.ids, batch.weights))
    expected = reference.moe_experts(*inputs, **layer.arguments())
    if (error := reference.row_errors(np.array(rows), expected).max()) > LARGEST_ERROR:
        raise SystemExit(f"{name} is {error:.1%} away from the reference.")


def race(contenders: dict[str, Contender], options: argparse.Namespace) -> Iterator[Cell]:
    for shape_name in options.shapes:
        shape = parse_shape(shape_name)
        layers = {name: Layer(contender, shape) for name, contender in contenders.items()}
        with contextlib.ExitStack() as stack:
            workers = {}
            for name, contender in contenders.items():
                python = getattr(options, contender.runner, sys.executable)
                workers[name] = Worker(python, contender, shape, options.skew)
                stack.callback(workers[name].close)
                workers[name].take_turn(1)  # one at a time, since loading needs spare memory
            for tokens in options.tokens:
                batches = [
                    Batch(shape, tokens, s, options.skew) for s in range(batch_count(tokens))
                ]
                turns = [{n: w.take_turn(tokens) for n, w in workers.items()} for _ in range(TURNS)]
                seconds = {}
                for name in workers:
                    check(name, layers[name], batches[0], turns[0][name]["rows"])
                    seconds[name] = statistics.median(s for t in turns for s in t[name]["seconds"])
                hit = statistics.mean(len(np.unique(batch.ids)) for batch in batches)
                yield Cell(shape_name, shape, tokens, hit, seconds)


def print_limits() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("cpu_limits.cc"), Path(folder, "limits")
        subprocess.run(
            ["g++", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True
        )
        read, multiply = subprocess.check_output([program], env=ENVIRONMENT, text=True).split()
    peak = f" and multiplies bf16 at {multiply} GFLOP/s" if int(multiply) else ""
    print(f"\nThis CPU reads {read} GB/s{peak}.")


def peers(options: argparse.Namespace) -> None:
    """moe_experts in bf16, against the peers, PyTorch's loop and the three separate ops."""
    print_limits()
    others = [name for name in ("zentorch", "vllm", "loop") if getattr(options, name)]
    contenders = {name: Contender(name) for name in ("fused", "three_ops", *others)}

    def describe(cell: Cell) -> tuple[list[object], list[float]]:
        ours, (hidden, width, _, top_k) = cell.seconds["fused"], cell.shape
        read = cell.experts_hit * contenders["fused"].expert_bytes(cell.shape) / ours / 1e9
        multiply = 6 * cell.tokens * top_k * hidden * width / ours / 1e9
        ratios = [cell.seconds[name] / ours for name in (*others, "three_ops")]
        if others:
            ratios.insert(-1, min(ratios[:-1]))
        return [cell.name, cell.tokens, ours * 1e3, round(read), round(multiply)], ratios

    names = [*others, *["fastest other"] * bool(others), "three ops"]
    print_table(["ms", "GB/s", "GFLOP/s", *names], map(describe, race(contenders, options)))


def types(options: argparse.Namespace) -> None:
    """moe_experts against PyTorch's loop in float16, in float32, and in bf16 held to AVX2."""
    if not options.loop:
        raise SystemExit("This table needs PyTorch: install it, or pass --loop.")
    for name, dtype, environment in (
        ("float16", "float16", {}),
        ("float32", "float32", {}),
        ("AVX2", "bfloat16", AVX2_ONLY),
    ):
        pair = {r: Contender(r, dtype, environment=environment) for r in ("fused", "loop")}
        rows = (
            ([c.name, c.tokens, c.seconds["fused"] * 1e3], [c.seconds["loop"] / c.seconds["fused"]])
            for c in race(pair, options)
        )
        print_table([f"{name}, ms", "loop"], rows)


def quantised(options: argparse.Namespace) -> None:
    """The speed-up of each quantised format over bf16 weights."""
    formats = {
        "int8": ("weight_only_int8", -1),
        "int8, g=128": ("weight_only_int8", 128),
        "int4": ("weight_only_int4", -1),
        "int4, g=128": ("weight_only_int4", 128),
        "int4, g=64": ("weight_only_int4", 64),
        "FP8": ("block_wise_fp8", -1),
    }
    contenders = {name: Contender("fused", "bfloat16", *how) for name, how in formats.items()}
    rows = (
        (
            [cell.name, cell.tokens, cell.seconds["bf16"] * 1e3],
            [cell.seconds["bf16"] / cell.seconds[name] for name in formats],
        )
        for cell in race({"bf16": Contender("fused"), **contenders}, options)
    )
    print_table(["bf16, ms", *formats], rows)
