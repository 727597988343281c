"""Tables that check whole layers and time them against one another, in turns."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fastdeploy_moe import reference
from fastdeploy_moe.benchmark.tables import print_table
from fastdeploy_moe.benchmark.workload import stored_bytes
from fastdeploy_moe.testing import Problem

from ..shapes import FORMATS, parse_shape, quantized
from . import ENVIRONMENT
from .inputs import batch_of, experts_of, weights_of
from .runners import Batch
from .worker import Worker

TURNS = 9
TOKENS_TO_ROTATE = 64
# Small layers rotate among copies, so that their weights never come from a cache.
WEIGHT_BYTES_TO_ROTATE = 600 << 20
# PyTorch's loop, which sums in 16 bits, comes close to this.
LARGEST_ERROR = 0.02
# ggml quantises the weights itself, and is compared with the reference on unquantised ones.
GGML_ERRORS = {"BF16": LARGEST_ERROR, "Q8_0": 0.03, "Q4_K": 0.2}

AVX2_ONLY = {
    "FASTDEPLOY_MOE_CPU_PATH": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Contender:
    """One way to run a layer. `runner` names a function of runners.py, and `weights` a format."""

    runner: str
    dtype: str = "bfloat16"
    weights: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    layout: str | None = None  # by default, the option's
    largest_error: float = LARGEST_ERROR

    def problem(self, shape: Problem) -> Problem:
        problem = shape.but(dtype=self.dtype, layout=self.layout or shape.layout)
        return quantized(problem, self.weights) if self.weights else problem


@dataclass
class Cell:
    name: str
    shape: Problem
    tokens: int
    experts_hit: float
    seconds: dict[str, float]


def check(name: str, problem: Problem, batch: Batch, rows: list[list[float]], limit: float) -> None:
    x, ids, weights = (bits.array()[: len(rows)] for bits in (batch.x, batch.ids, batch.weights))
    expected = reference.moe_experts(x, ids, weights, experts_of(problem))
    if (error := reference.row_errors(np.array(rows), expected).max()) > limit:
        raise SystemExit(f"{name} is {error:.1%} away from the reference.")


def race(contenders: dict[str, Contender], options: argparse.Namespace) -> Iterator[Cell]:
    for shape_name in options.shapes:
        shape = parse_shape(shape_name, skew=options.skew, layout=options.layout)
        problems = {name: contender.problem(shape) for name, contender in contenders.items()}
        with contextlib.ExitStack() as stack:
            workers = {}
            for name, contender in contenders.items():
                python = getattr(options, contender.runner, sys.executable)
                workers[name] = Worker(python, contender.environment)
                stack.callback(workers[name].close)
                copies = -(-WEIGHT_BYTES_TO_ROTATE // stored_bytes(experts_of(problems[name])))
                workers[name].ask("load", contender.runner, weights_of(problems[name]), copies)
            for tokens in options.tokens:
                seeds = range(max(1, TOKENS_TO_ROTATE // tokens))
                for name, problem in problems.items():
                    batches = [batch_of(problem, tokens, seed) for seed in seeds]
                    rows = workers[name].ask("prepare", batches)
                    check(name, problem, batches[0], rows, contenders[name].largest_error)
                turns = [{n: w.ask("take_turn") for n, w in workers.items()} for _ in range(TURNS)]
                seconds = {n: statistics.median(s for t in turns for s in t[n]) for n in workers}
                hit = statistics.mean(len(np.unique(batch.ids.array())) for batch in batches)
                yield Cell(shape_name, shape, tokens, hit, seconds)


def print_limits() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("limits.cc"), Path(folder, "limits")
        subprocess.run(
            ["g++", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True
        )
        read, multiply = subprocess.check_output([program], env=ENVIRONMENT, text=True).split()
    peak = f" and multiplies bf16 at {multiply} GFLOP/s" if int(multiply) else ""
    print(f"\nThis CPU reads {read} GB/s{peak}.")


def peers(options: argparse.Namespace) -> None:
    """moe_experts on bf16 [E,N,K] weights, against the peers, [E,K,N] and the three ops."""
    print_limits()
    others = [name for name in ("zentorch", "vllm", "loop") if getattr(options, name)]
    contenders = {name: Contender(name, layout="nk") for name in ("fused", "three_ops", *others)}
    contenders["kn"] = Contender("fused", layout="kn")

    def describe(cell: Cell) -> tuple[list[object], list[float]]:
        ours, shape = cell.seconds["fused"], cell.shape
        read = cell.experts_hit / shape.experts * stored_bytes(experts_of(shape)) / ours / 1e9
        multiply = 6 * cell.tokens * shape.top_k * shape.hidden * shape.width / ours / 1e9
        ratios = [cell.seconds[name] / ours for name in others]
        ratios += [min(ratios)] if others else []
        ratios += [cell.seconds[name] / ours for name in ("kn", "three_ops")]
        return [cell.name, cell.tokens, ours * 1e3, round(read), round(multiply)], ratios

    names = [*others, *["fastest other"] * bool(others), "[E,K,N]", "three ops"]
    print_table(["ms", "GB/s", "GFLOP/s", *names], map(describe, race(contenders, options)))
    print_limits()


def ggml(options: argparse.Namespace) -> None:
    """moe_experts held to AVX2, in bf16, int8 and int4, against ggml's BF16, Q8_0 and Q4_K."""
    if not (prefix := options.ggml_prefix):
        raise SystemExit("This table needs ggml: pass --ggml-prefix.")
    formats = {"BF16": None, "Q8_0": "int8", "Q4_K": "int4-g32"}
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("ggml_layer.cc"), Path(folder, "layer.so")
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lggml-cpu", "-lggml-base"]
        flags += ["-Xlinker", f"-rpath={prefix}/lib", "-O2", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["g++", source, *flags, "-o", library], check=True)
        contenders = {}
        for kind, ours in formats.items():
            settings = {"GGML_LAYER": str(library), "GGML_TYPE": kind}
            contenders[kind] = Contender(
                "ggml", environment=settings, layout="nk", largest_error=GGML_ERRORS[kind]
            )
            contenders[f"our {kind}"] = Contender(
                "fused", weights=ours, environment=AVX2_ONLY, layout="nk"
            )

        def describe(cell: Cell) -> tuple[list[object], list[float]]:
            ours = [cell.seconds[f"our {kind}"] for kind in formats]
            ratios = [cell.seconds[kind] / time for kind, time in zip(formats, ours, strict=True)]
            return [cell.name, cell.tokens, *(time * 1e3 for time in ours)], ratios

        names = [f"{name or 'bf16'}, ms" for name in formats.values()]
        print_table([*names, *formats], map(describe, race(contenders, options)))


def invariance(options: argparse.Namespace) -> None:
    """The time with batch_invariant over that without."""
    formats = [None, *(options.formats or FORMATS)]
    contenders = {
        f"{runner} {name}": Contender(runner, weights=name)
        for name in formats
        for runner in ("fused", "invariant")
    }
    rows = (
        (
            [c.name, c.tokens],
            [c.seconds[f"invariant {n}"] / c.seconds[f"fused {n}"] for n in formats],
        )
        for c in race(contenders, options)
    )
    print_table([name or "bf16" for name in formats], rows)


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
    formats = options.formats or FORMATS
    contenders = {name: Contender("fused", weights=name) for name in formats}
    rows = (
        (
            [cell.name, cell.tokens, cell.seconds["bf16"] * 1e3],
            [cell.seconds["bf16"] / cell.seconds[name] for name in formats],
        )
        for cell in race({"bf16": Contender("fused"), **contenders}, options)
    )
    print_table(["bf16, ms", *formats], rows)
