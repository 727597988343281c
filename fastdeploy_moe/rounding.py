"""Rounds float32 matrices [K,N] to the nearest values of each quantised format.

Each function may overwrite its matrix, and returns the format's tensors for one expert.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ._arrays import Array

# The order in which weight_quantize stores each tile of 64 inputs, by bits a value.
_TILE_ORDER = {
    8: np.arange(64).reshape(4, 2, 8).transpose(0, 2, 1).ravel(),
    4: np.arange(64).reshape(2, 4, 4, 2).transpose(0, 2, 3, 1).ravel(),
}
# Adding this and truncating rounds halves away from zero. With 0.5 the sum itself could round up.
_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0)).view(np.uint32)
_SIGN_BIT = np.uint32(1 << 31)
_EXPONENT_BITS = np.uint32(0xFF << 23)
_E4M3_MAX = 448
_E4M3_LEAST_NORMAL = np.float32(2**-6).view(np.uint32)


def round_to_integers(
    values: Array, dtype: np.dtype[Any], bits: int, group_size: int | None
) -> tuple[Array, Array]:
    inputs, outputs = values.shape
    largest = 2 ** (bits - 1) - 1
    groups = values.reshape(-1, group_size or inputs, outputs)
    scale = _scale_in(dtype, np.abs(groups).max(axis=1) / largest)
    groups /= np.where(scale == 0, 1, scale.astype(np.float32))[:, None]

    values += (values.view(np.uint32) & _SIGN_BIT | _UNDER_HALF).view(np.float32)
    integers = np.clip(values, -largest, largest, out=values).astype(np.int8)
    unsigned = integers.view(np.uint8) + np.uint8(largest + 1)

    tiles = unsigned.reshape(-1, 64, outputs)[:, _TILE_ORDER[bits]]
    if bits == 4:
        tiles = tiles[:, 0::2] + tiles[:, 1::2] * np.uint8(16)
    # The tiles of a few neighbouring outputs alternate, in runs of 128 bytes.
    runs = tiles.reshape(*tiles.shape[:2], -1, 16 // bits).transpose(2, 0, 3, 1)
    return runs.reshape(-1, inputs).view(np.int8), scale if group_size else scale[0]


def _scale_in(dtype: np.dtype[Any], exact: Array) -> Array:
    """A subnormal scale is rounded up, since the nearest may be far too small, or zero."""
    scale = exact.astype(dtype)
    too_small = (exact < float(ml_dtypes.finfo(dtype).tiny)) & (scale.astype(np.float32) < exact)
    scale.view(f"u{scale.itemsize}")[...] += too_small
    return scale


def round_to_fp8_blocks(values: Array, dtype: np.dtype[Any], block: int) -> tuple[Array, Array]:
    inputs, outputs = values.shape
    rows = np.split(values, range(block, inputs, block))
    peaks = np.stack([np.abs(part).max(axis=0) for part in rows])
    peaks = np.maximum.reduceat(peaks, range(0, outputs, block), axis=1)
    scale = np.maximum(peaks / _E4M3_MAX, np.finfo(np.float32).tiny)
    for part, divisors in zip(rows, scale.repeat(block, axis=1), strict=True):
        part /= divisors[:outputs]
    return np.ascontiguousarray(to_e4m3(values).T), scale.T


def to_e4m3(values: Array) -> Array:
    """For float32 values that are in range. The bits of `astype`, several times as fast."""
    # In the sum with 2^20 times a value's power of two, the last bit is worth one E4M3 step.
    power = np.maximum(values.view(np.uint32) & _EXPONENT_BITS, _E4M3_LEAST_NORMAL)
    addend = (power + np.uint32(20 << 23)).view(np.float32)
    steps = (np.abs(values) + addend).view(np.uint32).astype(np.uint8)
    codes = steps + ((power - _E4M3_LEAST_NORMAL) >> 20).astype(np.uint8)
    codes += np.signbit(values).view(np.uint8) * np.uint8(128)
    return np.asarray(codes).view(ml_dtypes.float8_e4m3fn)
