"""NumPy arrays that can become a layer's weights without being copied."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and FP8)
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

_CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike, make: Any = np.empty) -> Array:
    """NumPy aligns to 16 bytes, with which every vector load would straddle two cache lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer: Array = make(size + _CACHE_LINE, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE
    return buffer[start : start + size].view(dtype).reshape(shape)


def underflows(exact: Array, rounded: Array) -> bool:
    """Whether any expert's scales lost more than bfloat16 would take from them."""
    exact, rounded = (a.reshape(len(a), -1).astype(np.float64) for a in (exact, rounded))
    errors, sizes = (np.linalg.norm(a, axis=1) for a in (rounded - exact, exact))
    return bool((errors > 2.0**-8 * sizes).any())


def stack_experts(
    work: Callable[[int], Mapping[str, Array]], experts: Sequence[int], label: str
) -> dict[str, Array]:
    """Stacks the arrays that `work` makes for each expert, on all cores. A terminal shows a bar."""
    from huggingface_hub.utils.tqdm import tqdm  # which is slow to import

    stacks: dict[str, Array] = {}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(work, experts)
        shown = tqdm(results, label, len(experts), leave=False, unit="expert", disable=None)
        for index, parts in enumerate(shown):
            stacks = stacks or {
                name: aligned_empty((len(experts), *part.shape), part.dtype)
                for name, part in parts.items()
            }
            for name, part in parts.items():
                stacks[name][index] = part
    return stacks
