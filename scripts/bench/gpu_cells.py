"""The cells of the GPU benchmark's tables: their inputs, and how their times are shown."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from . import gpu_deep_gemm
from .gpu_problems import (
    Batch,
    Weights,
    random_batches,
    random_layers,
)
from .shapes import LayerShape, parse_shape

Row = tuple[list[object], list[float]]


def shown(*times: float | None) -> list[str]:
    return ["" if t is None else f"{t:.1f}" if t < 1000 else f"{t:.0f}" for t in times]


def cells(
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
