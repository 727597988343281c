"""How a checkpoint stores one matrix: a record for each stored format, whatever the family.

A new format is one `Reader`, and an entry in `_QUANT_METHODS` that offers it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array
from ..formats import BLOCK_FP8, FP8_BLOCK, SCALE, UNQUANTIZED, VALUES, WeightFormat
from .model_config import text_sections

_FP8 = "float8_e4m3fn"
_FLOATS = ("float64", "float32", "float16", "bfloat16")
# Copying this many rows at a time keeps a transposition in cache and a conversion small.
_ROWS_AT_ONCE = 64
_PADDING = 32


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


@dataclass(frozen=True, eq=False)
class Reader:
    """A stored format. It reads a matrix if the checkpoint has all of its components."""

    format: WeightFormat  # the layer's format that holds these values exactly
    components: tuple[Component, ...]
    # Takes the format's tensors by suffix, with the outputs as their rows, and the components.
    fill: Callable[..., None]
    # From those tensors to floats [N,K], for experts that are not all stored alike.
    decode: Callable[[Mapping[str, Array]], Array]


def copy_floats(target: Array, source: Stored) -> None:
    """Rounds to the target's dtype, and refuses what would overflow."""
    name, values = source
    if values.dtype.name not in _FLOATS:
        cause = ", and has no scales that config.json declares" if values.dtype == _FP8 else ""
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


DENSE = Reader(
    UNQUANTIZED,
    (Component(str),),
    fill=lambda tensors, weight: copy_floats(tensors[VALUES], weight),
    decode=lambda tensors: tensors[VALUES],
)


def _fill_block_fp8(tensors: Mapping[str, Array], weight: Stored, scale: Stored) -> None:
    target, (name, values) = tensors[VALUES], weight
    if values.dtype != _FP8:  # Tools that do not know FP8 widen it, and keep the scales.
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
    copy_floats(tensors[SCALE], scale)
    if not np.isfinite(tensors[SCALE]).all():
        raise ValueError(f"{scale.name} has NaN or infinity among its scales")


def _decode_block_fp8(tensors: Mapping[str, Array]) -> Array:
    values = tensors[VALUES].astype(np.float32)
    scales = tensors[SCALE].repeat(FP8_BLOCK, 0).repeat(FP8_BLOCK, 1)
    values *= scales[: len(values), : values.shape[1]]
    return values


def _block_fp8(scale_name: Callable[[str], str]) -> Reader:
    components = Component(str), Component(scale_name, FP8_BLOCK, FP8_BLOCK)
    return Reader(BLOCK_FP8, components, _fill_block_fp8, _decode_block_fp8)


_BLOCK_FP8 = (
    _block_fp8(lambda name: f"{name}_scale_inv"),
    _block_fp8(lambda name: f"{name.removesuffix('.weight')}.scale"),  # DeepSeek-V4
)


def _fp8_readers(quantization: Mapping[str, Any]) -> tuple[Reader, ...]:
    for name, allowed in {"weight_block_size": [FP8_BLOCK] * 2, "expert_dtype": "fp8"}.items():
        if quantization.get(name, allowed) != allowed:
            raise ValueError(f"config.json's {name} must be {allowed}, but is {quantization[name]}")
    return _BLOCK_FP8


# From a quantization_config to the readers that its matrices may need.
_QUANT_METHODS: dict[str, Callable[[Mapping[str, Any]], tuple[Reader, ...]]] = {"fp8": _fp8_readers}


def readers_for(config: Mapping[str, Any]) -> tuple[Reader, ...]:
    """In the order in which to try them. Any checkpoint may leave some matrices dense."""
    sections = [*text_sections(config)]
    quantization = next(filter(None, (s.get("quantization_config") for s in sections)), None)
    if quantization is None:
        return (DENSE,)
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if not isinstance(method, str) or method not in _QUANT_METHODS:
        raise ValueError(
            f"the checkpoint is quantised with {method or quantization!r}, which is not supported: "
            f"use one in {' or '.join(_QUANT_METHODS)}, or an unquantised one with quant_method="
        )
    if quantization.get("expert_dtype") is None and "expert_dtype" in sections[-1]:
        quantization = {**quantization, "expert_dtype": sections[-1]["expert_dtype"]}
    return (*_QUANT_METHODS[method](quantization), DENSE)
