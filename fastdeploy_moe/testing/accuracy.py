"""How close to the reference a result must be, by the relative L2 error of each row."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

from .._arrays import Array
from .._bindings import last_kernel_choice
from ..formats import BLOCK_FP8
from ..reference import row_errors
from ..reference.arrays import real_rows
from ..reference.experts import Projection

# float16 has three bits more than bfloat16.
TOLERANCES = {"bfloat16": 0.01, "float16": 0.01 / 8, "float32": 2e-5}
FP8_MARGIN = 1.1
_FP8_GROUP, _FP8_MAX = 128, 448


def assert_rows_close(actual: Array, expected: Array, tolerance: float | None = None) -> None:
    """By default, within the tolerance of `actual`'s dtype."""
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {actual.shape}, not {expected.shape}")
    tolerance = tolerance or TOLERANCES.get(actual.dtype.name, TOLERANCES["bfloat16"])
    errors = row_errors(actual, expected)
    wrong = np.flatnonzero(errors > tolerance)
    if wrong.size:
        raise AssertionError(
            f"{wrong.size} of {errors.size} rows are off by more than {tolerance:.3g}, at worst by "
            f"{errors.max():.3g}: rows {wrong[:12]} by {errors[wrong[:12]].round(4)}"
        )


def used_fp8() -> bool:
    """Whether this thread's last op rounded its activations to FP8."""
    return "fp8 activations" in last_kernel_choice()


def round_to_fp8(rows: Array) -> Array:
    """The usual rule: each 128 values of a row are divided by their largest / 448, and rounded."""
    rows = real_rows(rows)
    peaks = np.maximum.reduceat(np.abs(rows), np.arange(0, rows.shape[1], _FP8_GROUP), axis=1)
    scales = np.where(peaks == 0, 1, peaks / _FP8_MAX).repeat(_FP8_GROUP, 1)[:, : rows.shape[1]]
    return (rows / scales).astype("float8_e4m3fn").astype(np.float64) * scales


@contextlib.contextmanager
def fp8_activations() -> Iterator[None]:
    """Inside, the reference rounds the inputs of block_wise_fp8 matrices by the usual rule."""
    multiply = Projection.__call__

    def round_and_multiply(projection: Projection, rows: Array, *rest: Any) -> Array:
        rounds = projection.experts.quant_method == BLOCK_FP8.quant_method
        return multiply(projection, round_to_fp8(rows) if rounds else rows, *rest)

    with mock.patch.object(Projection, "__call__", round_and_multiply):
        yield


def assert_as_close_as_fp8(actual: Array, expected: Array, rounded: Array) -> None:
    """For a call that `used_fp8()`. `rounded` is the reference under `fp8_activations()`."""
    usual, unrounded = row_errors(rounded, expected), TOLERANCES[actual.dtype.name]
    assert_rows_close(actual, expected, max(FP8_MARGIN * usual.max(), unrounded))
    mean = row_errors(actual, expected).mean()
    if mean > max(FP8_MARGIN * usual.mean(), unrounded):
        raise AssertionError(f"the mean row is off by {mean:.3g}, and by rule {usual.mean():.3g}")
