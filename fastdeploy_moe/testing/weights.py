"""Random experts in any format, drawn directly as they are stored."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from .. import reference
from .._arrays import Array
from ..activations import HALVES, Activation
from ..experts import ExpertWeights
from ..formats import (
    GLOBAL_SCALE,
    SCALE,
    UNQUANTIZED,
    VALUES,
    ZERO_POINT,
    WeightFormat,
    formats_named,
)

Shape = tuple[int, ...]

# Long arrays repeat their values to save time. With a prime period no two tiles are alike.
PERIOD = 262_147
_ROW_SHIFT = 1009
PROJECTIONS = ("up_gate_proj", "down_proj")
# Of unquantised weights: `ExpertWeights.layout`, and the projections that are transposed views.
LAYOUTS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    "kn": (None, ()),
    "nk": ("nk", ()),
    "transposed": (None, PROJECTIONS),
    "kn+nk": (None, ("down_proj",)),
    "nk+kn": ("nk", ("down_proj",)),
}
_FP8_DEVIATION = 64.0


def periodic(draw: Callable[[int], Array], shape: Shape) -> Array:
    """A read-only view of `draw(count)`, repeated. Long rows overlap, each starting elsewhere."""
    size, row = math.prod(shape), math.prod(shape[1:])
    period, step = draw(min(size, PERIOD)), row if size <= PERIOD else min(row, _ROW_SHIFT)
    pool = np.resize(period, max(shape[0] - 1, 0) * step + row).view(f"u{period.itemsize}")
    rows = as_strided(pool, (shape[0], row), (step * pool.itemsize, pool.itemsize), writeable=False)
    return rows.reshape(shape).view(period.dtype)


def normal(
    rng: np.random.Generator, shape: Shape, dtype: DTypeLike, size: float, positive: bool = False
) -> Array:
    def draw(count: int) -> Array:
        values = rng.standard_normal(count, np.float32)
        return ((np.abs(values) + 0.25 if positive else values) * size).astype(dtype)

    return periodic(draw, shape)


def _codes(rng: np.random.Generator, shape: Shape, dtype: Any, positive: bool = False) -> Array:
    if np.issubdtype(dtype, np.integer):
        return periodic(lambda count: rng.integers(-128, 128, count, np.int8).view(dtype), shape)
    return normal(rng, shape, dtype, _FP8_DEVIATION, positive)


@functools.cache
def _typical_code(quant_method: str) -> int:
    """The root mean square of random codes."""
    spec = formats_named(quant_method)[0].specs("", 1, 256, 512)[VALUES]
    values = reference.unpack(_codes(np.random.default_rng(0), *spec), quant_method)
    return round(math.sqrt(np.mean(values**2)))


def _scales(rng: np.random.Generator, shape: Shape, dtype: DTypeLike, size: float) -> Array:
    def draw(count: int) -> Array:
        if dtype == "uint8":  # biased exponents
            return np.rint(rng.uniform(-2, 1.2, count) + math.log2(size) + 127).astype(dtype)
        return (rng.uniform(0.5, 1.5, count) * size).astype(dtype)

    return periodic(draw, shape)


def _matrices(
    rng: np.random.Generator,
    weight_format: WeightFormat,
    sizes: tuple[int, int, int],
    dtype: DTypeLike,
    positive: bool,
) -> dict[str, Array]:
    """By suffix, the tensors of [E,K,N] matrices whose outputs are about as large as the inputs."""
    size = 1 / sizes[1] if positive else sizes[1] ** -0.5
    if not weight_format.is_quantized:
        return {VALUES: normal(rng, sizes, dtype, size, positive)}

    specs = weight_format.specs("", *sizes)
    tensors = {VALUES: _codes(rng, *specs[VALUES], positive)}
    size /= _typical_code(weight_format.quant_method)
    if GLOBAL_SCALE in specs:
        tensors[GLOBAL_SCALE] = _scales(
            rng, specs[GLOBAL_SCALE].shape, "float32", size / _FP8_DEVIATION
        )
        size = _FP8_DEVIATION
    if ZERO_POINT in specs:  # GPTQ's reach one further than the codes do
        shape = specs[ZERO_POINT].shape
        tensors[ZERO_POINT] = periodic(lambda count: rng.integers(-8, 9, count, np.int8), shape)
        size /= math.sqrt(2)
    return tensors | {SCALE: _scales(rng, specs[SCALE].shape, specs[SCALE].dtype or dtype, size)}


def _coarsen(scale: Array, column_scales: str, has_halves: bool) -> Array:
    """From a float32 scale for each column."""
    scale = scale.reshape(scale.shape[:2])
    if column_scales == "half":
        return scale[:, : 1 + has_halves]
    return scale[:, 0] if column_scales == "matrix" else scale


def random_experts(
    rng: np.random.Generator,
    experts: int,
    hidden: int,
    width: int,
    dtype: DTypeLike = "bfloat16",
    weight_format: WeightFormat = UNQUANTIZED,
    activation: Activation | str = "swiglu",
    layout: str = "kn",
    positive: bool = False,
    column_scales: str = "column",
    down_format: WeightFormat | None = None,
) -> ExpertWeights:
    """Distinct experts without biases, as read-only views that cost about one expert's memory.

    `layout` is one of LAYOUTS. `positive` keeps short sums from cancelling. FP8's scales
    without blocks, and NVFP4's global ones, are one for each "column", "half" or "matrix".
    """
    if weight_format.is_quantized and layout != "kn":
        raise ValueError(f"layout {layout!r} is for unquantised weights, not for {weight_format}")
    declared, views = LAYOUTS[layout]
    columns = Activation.of(activation).columns_per_feature * width
    fields: dict[str, Any] = {}
    for name, sizes in zip(PROJECTIONS, [(hidden, columns), (width, hidden)], strict=True):
        is_first = name == PROJECTIONS[0]
        record = weight_format if is_first else down_format or weight_format
        tensors = _matrices(rng, record, (experts, *sizes), dtype, positive)
        has_halves = is_first and Activation.of(activation).layout == HALVES
        for suffix, stored in record.tensors.items():
            if stored.dtype == "float32" and "k" not in stored.axes:
                tensors[suffix] = _coarsen(tensors[suffix], column_scales, has_halves)
        if (declared == "nk") != (name in views):
            tensors[VALUES] = tensors[VALUES].reshape(experts, *sizes[::-1])
        if name in views:
            tensors[VALUES] = tensors[VALUES].swapaxes(1, 2)
        fields |= {name + (suffix or "_weight"): tensor for suffix, tensor in tensors.items()}
    return ExpertWeights(
        **fields, quant_method=weight_format.quant_method, activation=activation, layout=declared
    )


def fields_of(experts: ExpertWeights) -> dict[str, Any]:
    return {field.name: getattr(experts, field.name) for field in dataclasses.fields(experts)}


def map_arrays(function: Callable[[Array], Any], value: Any) -> Any:
    """Replaces an array, or each array inside a dict or an `ExpertWeights`."""
    if isinstance(value, ExpertWeights):
        return ExpertWeights(**map_arrays(function, fields_of(value)))
    if isinstance(value, dict):
        return {name: map_arrays(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, np.ndarray) else value


def is_transposed(array: Array) -> bool:
    """Whether this is a stack of matrices whose columns, not rows, are contiguous."""
    return array.ndim == 3 and array.strides[1] == array.itemsize < array.strides[2]


def memory_under(array: Array) -> Array:
    """As integers of its item size, all that a view with no negative stride can reach."""
    span = sum((size - 1) * step for size, step in zip(array.shape, array.strides, strict=True))
    bits = np.asarray(array).view(f"i{array.itemsize}")
    return as_strided(bits, [1 + span // array.itemsize], [array.itemsize], writeable=False)
