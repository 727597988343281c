"""The cells of the GPU benchmark's tables: their inputs, and their floors."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fastdeploy_moe.benchmark.cuda_timing import microseconds
from fastdeploy_moe.benchmark.workload import Batch, Rates, Workload
from fastdeploy_moe.testing import Problem, TorchDevice

from ..shapes import SHARED_WIDTHS, parse_shape, quantized

Row = tuple[list[object], list[float]]

GPU = TorchDevice(on_gpu=True)
# What an H100 80GB HBM3 reads, and sustains in cuBLAS.
H100, H100_FP8 = Rates(3.2e6, 705e6), Rates(3.2e6, 1300e6)


class Cell(NamedTuple):
    name: str
    tokens: int
    workload: Workload
    batches: list[Batch]

    def checked_time(
        self, label: str, layer: Callable[[Batch], Any], tolerance: float = 0.01
    ) -> float:
        self.workload.check(f"{label} on {self.name}", layer, self.batches[0], tolerance)
        return microseconds(layer, self.batches)

    def floor(self, with_router: bool = False) -> float:
        rates = H100_FP8 if self.workload.problem.quant_method == "block_wise_fp8" else H100
        return self.workload.floor(self.batches, rates, with_router)


def problem_of(name: str, options: argparse.Namespace) -> Problem:
    return parse_shape(name, dtype=options.dtype, skew=options.skew, layout=options.layout)


def cells(
    options: argparse.Namespace, weights: str | None = None, with_shared: bool = False
) -> Iterator[Cell]:
    """`weights` is a name from FORMATS. Each shape is freed before the next is made."""
    for name in options.shapes:
        problem = problem_of(name, options)
        if with_shared:
            problem = problem.but(shared_width=SHARED_WIDTHS.get(name, 0))
        workload = Workload(GPU, quantized(problem, weights) if weights else problem)
        for tokens in options.tokens:
            batches = workload.batches(tokens)
            yield Cell(name, tokens, workload, batches)
            batches.clear()
        workload.layers.clear()
        torch.cuda.empty_cache()
        time.sleep(0.1)  # while the driver clears what was freed
