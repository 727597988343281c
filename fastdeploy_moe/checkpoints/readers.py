"""How a checkpoint stores one matrix: a record for each stored format, whatever the family.

A new format is one `Reader`, and an entry in quantization_config.py that offers it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._arrays import Array, underflows
from ..formats import BLOCK_FP8, COLUMN_FP8, FP8_BLOCK, SCALE, UNQUANTIZED, VALUES, WeightFormat

FP8 = "float8_e4m3fn"
_FLOATS = ("float64", "float32", "float16", "bfloat16")
# Copying this many rows at a time keeps a transposition in cache and a conversion small.
_ROWS_AT_ONCE = 64
_PADDING = 32
WHOLE = 0  # outputs or inputs for each element: all that there are


class Stored(NamedTuple):
    """A tensor's full name, and the wanted part of it, with the outputs as its rows."""

    name: str
    values: Array


@dataclass(frozen=True)
class Component:
    """One of the tensors that store a matrix."""

    name: Callable[[str], str]  # from the name that the family gives the matrix
    outputs_per_element: int = 1
    inputs_per_element: int = 1
    dtypes: tuple[str, ...] = ()  # if not floats
    is_in_out: bool = False  # whatever the order of the matrix's name
    last_axis: int | None = None  # the size of one more axis, into which each row is cut


class Extra(NamedTuple):
    """A tensor that may lie beside a matrix, and that the layer does not need."""

    name: Callable[[str], str]
    # Takes it and the matrix's [N,K], and raises ValueError if leaving it out would be wrong.
    check: Callable[[Stored, tuple[int, int]], None] | None = None


def beside(part: str) -> Callable[[str], str]:
    """Names another tensor of a matrix's module, or of a stack that is no module."""
    return lambda name: (
        name.removesuffix("weight") + part if name.endswith(".weight") else f"{name}_{part}"
    )


def all_zero(part: str) -> Extra:
    def check(tensor: Stored, shape: tuple[int, int]) -> None:
        if tensor.values.astype(np.float32).any():
            raise ValueError(f"{tensor.name} is not zero, and the layer has no place for it")

    return Extra(beside(part), check)


# Activations are not rounded with a checkpoint's own scales.
UNUSED_ACTIVATION_SCALES = tuple(
    Extra(beside(part))
    for part in ("input_scale", "input_global_scale", "input_zero_point", "activation_scale")
)


@dataclass(frozen=True, eq=False)
class Reader:
    """A stored format. It reads a matrix if the checkpoint has all of its components."""

    format: WeightFormat  # the layer's format that holds these values exactly
    components: tuple[Component, ...]
    # Takes the format's tensors by suffix, with the outputs as their rows, and the components.
    fill: Callable[..., None]
    # From those tensors and K to floats [N,K], for experts that are not all stored alike.
    decode: Callable[[Mapping[str, Array], int], Array]
    extras: tuple[Extra, ...] = ()


def copy_floats(target: Array, source: Stored) -> None:
    """Rounds to the target's dtype, and refuses what would overflow."""
    name, values = source
    if values.dtype.name not in _FLOATS:
        cause = ", and has no scales that config.json declares" if values.dtype == FP8 else ""
        raise ValueError(f"{name} is {values.dtype}{cause}: it cannot be loaded as {target.dtype}")
    values, target = np.atleast_2d(values, target)
    if values.strides[0] < values.strides[1]:
        values, target = values.T, target.T  # to read the file in its own order
    # Only from float32 does NumPy report an overflow.
    narrows = target.dtype == np.float16 and values.dtype != np.float16
    bits = f"u{target.itemsize}"  # which NumPy moves faster than types that it does not know
    # Rows a power of two apart share their cache sets. Padded, they transpose twice as fast.
    columns = values.shape[1]
    staged = np.empty((_ROWS_AT_ONCE, columns + _PADDING), target.dtype)[:, :columns]
    try:
        with np.errstate(over="raise"):
            for start in range(0, len(values), _ROWS_AT_ONCE):
                rows = values[start : start + _ROWS_AT_ONCE]
                staged[: len(rows)] = rows.astype(np.float32) if narrows else rows
                target.view(bits)[start : start + len(rows)] = staged.view(bits)[: len(rows)]
    except FloatingPointError:
        raise ValueError(f"{name} has values too large for {target.dtype}: use bfloat16") from None


def copy_scales(target: Array, source: Stored) -> None:
    """One scale may serve all outputs."""
    name, values = source
    values = np.broadcast_to(values[:, 0] if target.ndim == 1 else values, target.shape)
    if values.dtype.name in _FLOATS and not np.isfinite(values).all():
        raise ValueError(f"{name} has NaN or infinity among its scales")
    copy_floats(target, Stored(name, values))
    if target.dtype == np.float16 != values.dtype and underflows(values[None], target[None]):
        raise ValueError(f"{name} has values too small for float16: use bfloat16")


DENSE = Reader(
    UNQUANTIZED,
    (Component(str),),
    fill=lambda tensors, weight: copy_floats(tensors[VALUES], weight),
    decode=lambda tensors, inputs: tensors[VALUES],
)


def _fill_fp8(tensors: Mapping[str, Array], weight: Stored, scale: Stored) -> None:
    target, (name, values) = tensors[VALUES], weight
    if values.dtype != FP8:  # Tools that do not know FP8 widen it, and keep the scales.
        copy_floats(target, weight)
        if (target.astype(values.dtype) != values).any():
            raise ValueError(
                f"{name} has the scales {scale.name}, but its {values.dtype} values are not FP8 "
                "numbers: if they are already scaled, remove the scales"
            )
    else:
        target.view(np.uint8)[...] = values.view(np.uint8)
    # Casts give NaN for what is too large for FP8, and the GPU kernels would read it as 480.
    if (target.view(np.uint8) & 0x7F).max(initial=0) == 0x7F:
        raise ValueError(f"{name} has NaN among its FP8 weights")

    if scale.values.dtype in ("uint8", "float8_e8m0fnu"):  # powers of two
        scale = Stored(scale.name, scale.values.view("float8_e8m0fnu").astype(np.float32))
    copy_scales(tensors[SCALE], scale)


def _decode_fp8(tensors: Mapping[str, Array], inputs: int) -> Array:
    values, scales = tensors[VALUES].astype(np.float32), tensors[SCALE]
    if len(scales) < len(values):
        scales = scales.repeat(FP8_BLOCK, 0).repeat(FP8_BLOCK, 1)
    values *= scales[: len(values), :inputs]
    return values


_FP8_EXTRAS = (*UNUSED_ACTIVATION_SCALES, all_zero("weight_zero_point"))


def block_fp8(scale_name: Callable[[str], str], record: WeightFormat = BLOCK_FP8) -> Reader:
    components = Component(str), Component(scale_name, FP8_BLOCK, FP8_BLOCK)
    return Reader(record, components, _fill_fp8, _decode_fp8, _FP8_EXTRAS)


def column_fp8(scale_name: Callable[[str], str], outputs_a_scale: int) -> Reader:
    weight = Component(str, dtypes=(FP8, *_FLOATS))
    components = weight, Component(scale_name, outputs_a_scale, WHOLE)
    return Reader(COLUMN_FP8, components, _fill_fp8, _decode_fp8, _FP8_EXTRAS)
