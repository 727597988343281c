"""Rounds float32 matrices [K,N] to each quantised format.

Each function may overwrite its matrix, and returns the format's tensors for one expert.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ._arrays import Array
from .packing import interleave, join_nibbles


class _SmallFloat(NamedTuple):
    mantissa_bits: int
    least_normal: np.float32
    sign_bit: int


_E4M3, _E4M3_MAX = _SmallFloat(3, np.float32(2**-6), 128), 448
_E2M1, _E2M1_MAX = _SmallFloat(1, np.float32(1), 8), 6
_TINY = np.finfo(np.float32).tiny
_LEAST_MX_SCALE = np.float32(2**-125)  # so that its half is a normal number
# To how many steps a fit tries to round a group's peak. The larger the group, the more it pays to
# clip. Each trial adds to the time.
_INT4_STEPS: dict[int | None, tuple[float, ...]] = {
    32: (8, 7.4, 8.6),
    64: (8, 7.5, 8.7),
    128: (8, 8.5, 9.1),
    None: (8, 9, 10, 11, 12),
}
_NVFP4_PEAKS = (6, 4, 6.5)

# Adding this and truncating rounds halves away from zero. With 0.5 the sum itself could round up.
_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0)).view(np.uint32)
_SIGN_BIT = np.uint32(1 << 31)
_EXPONENT_BITS = np.uint32(0xFF << 23)


def round_to_integers(
    values: Array, dtype: np.dtype[Any], bits: int, group_size: int | None
) -> tuple[Array, Array]:
    inputs, outputs = values.shape
    largest = 2 ** (bits - 1) - 1
    groups = values.reshape(-1, group_size or inputs, outputs)
    scale = _scale_in(dtype, np.abs(groups).max(axis=1) / largest)
    groups /= _divisor(scale.astype(np.float32))[:, None]

    values += (values.view(np.uint32) & _SIGN_BIT | _UNDER_HALF).view(np.float32)
    integers = np.clip(values, -largest, largest, out=values).astype(np.int8)
    unsigned = integers.view(np.uint8) + np.uint8(largest + 1)
    return _stored(unsigned, bits), scale if group_size else scale[0]


def fit_int4(values: Array, dtype: np.dtype[Any], group_size: int | None) -> tuple[Array, Array]:
    """A group's value of largest size goes to about -8, so its scale may be negative."""
    groups = values.reshape(-1, group_size or len(values), values.shape[1])
    low, high = groups.min(axis=1), groups.max(axis=1)
    peak = np.where(high > -low, -high, -low)
    trials = [(peak / steps, 0) for steps in _INT4_STEPS[group_size]]
    # This raises the plain error, but lowers a model's perplexity. With zero points it does not.
    return _least_squares(groups, trials, dtype, favours_large=True)[:2]


def fit_int4_with_zero_points(
    values: Array, dtype: np.dtype[Any], group_size: int | None
) -> tuple[Array, ...]:
    groups = values.reshape(-1, group_size or len(values), values.shape[1])
    low, high = groups.min(axis=1, initial=0), groups.max(axis=1, initial=0)
    trials = []
    for steps in _INT4_STEPS[group_size]:
        scale = high / (2 * steps - 1) - low / (2 * steps - 1)
        middle = (low + high) / 2 / _divisor(scale)
        trials.append((scale, np.clip(np.rint(-0.5 - middle), -8, 7)))
    codes, scale, zero_point = _least_squares(groups, trials, dtype)
    return (codes, scale, zero_point) if group_size else (codes, scale[0], zero_point[0])


def _least_squares(
    groups: Array,
    trials: Sequence[tuple[Array, Any]],
    dtype: np.dtype[Any],
    favours_large: bool = False,
) -> tuple[Array, Array, Array]:
    """Rounds with each trial's scales and zero points, refits the scales, and keeps the best."""
    unit = _divisor(trials[0][0])
    groups /= unit[:, None]  # so that no square overflows
    integers, weighted, importance = np.empty_like(groups), np.empty_like(groups), None
    if favours_large:
        importance = groups * groups
        importance += importance.mean(axis=1, keepdims=True)

    def round_by(scale: Array, zero_point: Any) -> None:
        np.multiply(groups, (1 / _divisor(scale / unit))[:, None], out=integers)
        np.rint(integers, out=integers)
        if np.ndim(zero_point):  # np.clip is slow with arrays for bounds
            np.minimum(integers, 7 - zero_point[:, None], out=integers)
            np.maximum(integers, -8 - zero_point[:, None], out=integers)
        else:
            np.clip(integers, -8, 7, out=integers)

    best_gain, best_scale = np.zeros_like(unit), np.zeros_like(unit)
    best_zero_point: Any = 0
    for scale, zero_point in trials:
        round_by(scale, zero_point)
        weighted = (
            integers if importance is None else np.multiply(integers, importance, out=weighted)
        )
        product = _dot(weighted, groups)
        fitted = product / _divisor(_dot(weighted, integers))
        gain = fitted * product  # by how much the squared error is below the values' own
        is_better = gain > best_gain
        best_gain, best_scale = np.maximum(gain, best_gain), np.where(is_better, fitted, best_scale)
        if np.ndim(zero_point):
            best_zero_point = np.where(is_better, zero_point, best_zero_point)

    scale, zero_points = _scale_in(dtype, best_scale * unit), np.asarray(best_zero_point, np.int8)
    round_by(scale.astype(np.float32), best_zero_point)
    codes = integers.astype(np.int8) + (zero_points[:, None] + 8 if zero_points.ndim else 8)
    return _stored(codes.view(np.uint8).reshape(-1, groups.shape[2]), 4), scale, zero_points


def fit_mxfp4(values: Array, dtype: np.dtype[Any], group_size: int) -> tuple[Array, Array]:
    """Tries the least power of two that clips nothing, and half of it."""
    groups = values.reshape(-1, group_size, values.shape[1])
    exact = np.maximum(np.abs(groups).max(axis=1) / _E2M1_MAX, _LEAST_MX_SCALE)
    power = _next_power_of_two(exact)
    codes, scale = _closest_e2m1(groups, [power, power / 2])
    return codes, (scale.view(np.uint32) >> 23).astype(np.uint8)


def fit_nvfp4(values: Array, dtype: np.dtype[Any], group_size: int) -> tuple[Array, Array, Array]:
    """Each column's global scale is a power of two, so that it adds no rounding."""
    groups = values.reshape(-1, group_size, values.shape[1])
    peaks = np.abs(groups).max(axis=1)
    exact = peaks.max(axis=0) / (min(_NVFP4_PEAKS) * _E4M3_MAX)
    global_scale = _next_power_of_two(np.maximum(exact, _TINY))
    groups /= global_scale
    trials = [to_e4m3(peaks / global_scale / peak).astype(np.float32) for peak in _NVFP4_PEAKS]
    codes, scale = _closest_e2m1(groups, trials)
    return codes, to_e4m3(scale), global_scale


def _closest_e2m1(groups: Array, trials: Sequence[Array]) -> tuple[Array, Array]:
    """The stored codes, and for each group the trial scale that leaves the least error."""
    sizes, unit, errors = np.abs(groups), _divisor(trials[0]), []
    for scale in map(_divisor, trials):
        scaled = sizes / scale[:, None]
        clipped = np.minimum(scaled, _E2M1_MAX)
        addend = _rounding_addend(clipped, _E2M1)
        scaled -= clipped + addend - addend
        errors.append(_dot(scaled, scaled) * (scale / unit) ** 2)
    best, least = trials[0], errors[0]
    for scale, error in zip(trials[1:], errors[1:], strict=True):
        best, least = np.where((error < least) & (scale > 0), scale, best), np.minimum(error, least)
    groups /= _divisor(best)[:, None]
    codes = _float_codes(np.clip(groups, -_E2M1_MAX, _E2M1_MAX, out=groups), _E2M1)
    return _stored(codes.reshape(-1, groups.shape[2]), 4), best


def _stored(codes: Array, bits: int) -> Array:
    return interleave((join_nibbles(codes) if bits == 4 else codes).T, bits)


def _dot(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("gkn,gkn->gn", left, right))


def _divisor(scale: Array) -> Array:
    return np.where(scale == 0, np.float32(1), scale)


def _next_power_of_two(values: Array) -> Array:
    return ((values.view(np.uint32) + np.uint32((1 << 23) - 1)) & _EXPONENT_BITS).view(np.float32)


def _scale_in(dtype: np.dtype[Any], exact: Array) -> Array:
    """A subnormal scale is rounded up, since the nearest may be far too small, or zero."""
    scale = exact.astype(dtype)
    size = np.abs(exact)
    too_small = (size < float(ml_dtypes.finfo(dtype).tiny)) & (
        np.abs(scale.astype(np.float32)) < size
    )
    scale.view(f"u{scale.itemsize}")[...] += too_small
    return scale


def round_to_fp8_blocks(values: Array, dtype: np.dtype[Any], block: int) -> tuple[Array, Array]:
    inputs, outputs = values.shape
    rows = np.split(values, range(block, inputs, block))
    peaks = np.stack([np.abs(part).max(axis=0) for part in rows])
    peaks = np.maximum.reduceat(peaks, range(0, outputs, block), axis=1)
    scale = np.maximum(peaks / _E4M3_MAX, _TINY)
    for part, divisors in zip(rows, scale.repeat(block, axis=1), strict=True):
        part /= divisors[:outputs]
    return np.ascontiguousarray(to_e4m3(values).T), scale.T


def round_to_fp8_columns(values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    scale = np.maximum(np.abs(values).max(axis=0) / _E4M3_MAX, _TINY)
    values /= scale
    return np.ascontiguousarray(to_e4m3(values).T), scale[:, None]


def to_e4m3(values: Array) -> Array:
    """For float32 values that are in range. The bits of `astype`, several times as fast."""
    return _float_codes(values, _E4M3).view(ml_dtypes.float8_e4m3fn)


def _rounding_addend(values: Array, kind: _SmallFloat) -> Array:
    """In a value's sum with this, the last bit is worth one step of the small float."""
    power = np.maximum(values.view(np.uint32) & _EXPONENT_BITS, kind.least_normal.view(np.uint32))
    return np.asarray(power + np.uint32(23 - kind.mantissa_bits << 23)).view(np.float32)


def _float_codes(values: Array, kind: _SmallFloat) -> Array:
    addend = _rounding_addend(values, kind)
    steps = (np.abs(values) + addend).view(np.uint32).astype(np.uint8)
    least = _rounding_addend(np.zeros(1, np.float32), kind).view(np.uint32)
    codes = steps + (addend.view(np.uint32) - least >> 23 - kind.mantissa_bits).astype(np.uint8)
    return np.asarray(codes + np.signbit(values).view(np.uint8) * np.uint8(kind.sign_bit))
