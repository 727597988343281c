"""The readers of integers and 4-bit floats. They reorder a matrix's codes, and change none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .. import reference
from .._arrays import Array
from ..formats import (
    GLOBAL_SCALE,
    MXFP4,
    NO_GROUPS,
    NVFP4,
    SCALE,
    VALUES,
    ZERO_POINT,
    WeightFormat,
    weight_format,
)
from ..packing import interleave, join_nibbles
from .readers import (
    FP8,
    UNUSED_ACTIVATION_SCALES,
    WHOLE,
    Component,
    Extra,
    Reader,
    Stored,
    all_zero,
    beside,
    copy_scales,
)

Tensors = Mapping[str, Array]

_BYTES, _WORDS = ("uint8", "int8"), ("int32",)
_OUTPUTS_AT_ONCE = 128  # which bounds the temporaries, and keeps them in cache
_AWQ_NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)


def _bytes_of(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(np.uint8)


def _unpack_outputs(words: Array, bits: int, order: Sequence[int] | None = None) -> Array:
    """uint8 [X,N], from words [N·bits/32,X] that each hold a few neighbouring outputs."""
    codes = _bytes_of(words.T)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
    return codes.reshape(-1, 8).take(order, axis=1).reshape(codes.shape) if order else codes


def _repack(
    tensors: Tensors, source: Stored, bits: int, rows_of: Callable[[Array], Array] = _bytes_of
) -> None:
    """`rows_of` gives each output's unsigned codes as bytes, the even input in the low nibble."""
    target = tensors[VALUES]
    step = _OUTPUTS_AT_ONCE * bits // 8
    source_step = step * len(source.values) // len(target)
    for index in range(-(-len(target) // step)):
        rows = rows_of(source.values[index * source_step :][:source_step])
        target[index * step :][:step] = interleave(rows, bits)


def _decode(record: WeightFormat, tensors: Tensors, inputs: int) -> Array:
    parts = {
        suffix.lstrip("_"): np.moveaxis(tensors[suffix], 0, stored.axes.index("n"))[None]
        for suffix, stored in record.tensors.items()
    }
    weight, scale = parts.pop(VALUES), parts.pop("scale")
    matrices = reference.dequantize(weight, scale, record.quant_method, inputs=inputs, **parts)
    return np.asarray(matrices[0].T)


def _reader(
    record: WeightFormat, fill: Callable[..., None], *components: Component, extras: Sequence[Extra]
) -> Reader:
    return Reader(record, components, fill, functools.partial(_decode, record), tuple(extras))


# 4-bit floats


def _copy_byte_scales(target: Array, scale: Stored, nan_bits: int) -> None:
    codes = scale.values.view(np.uint8)
    if (codes & nan_bits == nan_bits).any():
        raise ValueError(f"{scale.name} has NaN among its scales")
    target.view(np.uint8)[...] = codes


def _fill_mxfp4(tensors: Tensors, weight: Stored, scale: Stored) -> None:
    _repack(tensors, weight, 4)
    _copy_byte_scales(tensors[SCALE], scale, 0xFF)


def mxfp4(
    weight: Callable[[str], str], scale: Callable[[str], str], bytes_a_block: int | None = None
) -> Reader:
    return _reader(
        MXFP4,
        _fill_mxfp4,
        Component(weight, 1, 2, _BYTES, last_axis=bytes_a_block),
        Component(scale, 1, 32, ("uint8", "float8_e8m0fnu")),
        extras=(*UNUSED_ACTIVATION_SCALES, _WEIGHT_SHAPE),
    )


def nvfp4(weight: Callable[[str], str], global_scale: str, divides: bool) -> Reader:
    def fill(tensors: Tensors, weight: Stored, scale: Stored, outer: Stored) -> None:
        _repack(tensors, weight, 4)
        _copy_byte_scales(tensors[SCALE], scale, 0x7F)
        factor = outer.values.astype(np.float64)
        with np.errstate(divide="ignore"):
            copy_scales(
                tensors[GLOBAL_SCALE], Stored(outer.name, 1 / factor if divides else factor)
            )

    return _reader(
        NVFP4,
        fill,
        Component(weight, 1, 2, _BYTES),
        Component(beside("weight_scale"), 1, 16, (FP8,)),
        Component(beside(global_scale), WHOLE, WHOLE),
        extras=(*UNUSED_ACTIVATION_SCALES, _WEIGHT_SHAPE),
    )


# Integers


def _check_shape(stated: Stored, shape: tuple[int, int]) -> None:
    if stated.values.ravel()[-2:].tolist() != list(shape):
        raise ValueError(
            f"{stated.name} must be {list(shape)} by config.json, but is {stated.values.tolist()}"
        )


_WEIGHT_SHAPE = Extra(beside("weight_shape"), _check_shape)


def _in_order(name: str, group_size: int) -> Extra:
    """The tensor that gives each input's group."""

    def check(groups: Stored, shape: tuple[int, int]) -> None:
        expected = np.arange(shape[1]) // (shape[1] if group_size == NO_GROUPS else group_size)
        if not np.array_equal(groups.values, expected):
            raise ValueError(
                f"{groups.name} puts the inputs in activation order, which is not supported"
            )

    return Extra(beside(name), check)


def _group_step(group_size: int) -> int:
    return WHOLE if group_size == NO_GROUPS else group_size


def _copy_zero_points(tensors: Tensors, codes: Array) -> None:
    """From [groups,N], on the scale of the unsigned codes."""
    target = tensors[ZERO_POINT]
    target[...] = (codes.T.astype(np.int8) - 8).reshape(target.shape)


def packed_integers(bits: int, group_size: int, zero_points: bool) -> Reader:
    """compressed-tensors' pack-quantized."""

    def fill(tensors: Tensors, weight: Stored, scale: Stored, zeros: Stored | None = None) -> None:
        _repack(tensors, weight, bits)
        copy_scales(tensors[SCALE], scale)
        if zeros:
            _copy_zero_points(tensors, _unpack_outputs(zeros.values, bits))

    step = _group_step(group_size)
    return _reader(
        weight_format(f"weight_only_int{bits}", group_size, zero_points),
        fill,
        Component(beside("weight_packed"), 1, 32 // bits, _WORDS),
        Component(beside("weight_scale"), 1, step),
        *[Component(beside("weight_zero_point"), 32 // bits, step, _WORDS)] * zero_points,
        extras=(*UNUSED_ACTIVATION_SCALES, _WEIGHT_SHAPE, _in_order("weight_g_idx", group_size)),
    )


def signed_bytes(group_size: int, outputs_a_scale: int = 1) -> Reader:
    """compressed-tensors' int-quantized."""

    def fill(tensors: Tensors, weight: Stored, scale: Stored) -> None:
        _repack(tensors, weight, 8, lambda rows: _bytes_of(rows) ^ np.uint8(128))
        copy_scales(tensors[SCALE], scale)

    return _reader(
        weight_format("weight_only_int8", group_size),
        fill,
        Component(str, dtypes=("int8",)),
        Component(beside("weight_scale"), outputs_a_scale, _group_step(group_size)),
        extras=(*UNUSED_ACTIVATION_SCALES, all_zero("weight_zero_point")),
    )


def _gptq_like(
    record: WeightFormat, fill: Callable[..., None], weight: Component, bits: int
) -> Reader:
    step = _group_step(record.group_size)
    return _reader(
        record,
        fill,
        weight,
        Component(beside("scales"), 1, step, is_in_out=True),
        Component(beside("qzeros"), 32 // bits, step, _WORDS, is_in_out=True),
        # Some of these quantisers give every matrix a bias.
        extras=(_in_order("g_idx", record.group_size), all_zero("bias")),
    )


def gptq(bits: int, group_size: int, is_symmetric: bool, zero_offset: int) -> Reader:
    """`zero_offset` is what must be added to a stored zero point."""

    def fill(tensors: Tensors, weight: Stored, scale: Stored, zeros: Stored) -> None:
        _repack(tensors, weight, bits)
        copy_scales(tensors[SCALE], scale)
        codes = _unpack_outputs(zeros.values, bits) + np.uint8(zero_offset)
        if not is_symmetric:
            _copy_zero_points(tensors, codes)
        elif (codes != 2 ** (bits - 1)).any():
            raise ValueError(
                f"{zeros.name} has zero points other than {2 ** (bits - 1)}, so config.json's sym "
                "or checkpoint_format is wrong"
            )

    record = weight_format(f"weight_only_int{bits}", group_size, not is_symmetric)
    weight = Component(beside("qweight"), 1, 32 // bits, _WORDS, is_in_out=True)
    return _gptq_like(record, fill, weight, bits)


def awq(group_size: int) -> Reader:
    unpack = functools.partial(_unpack_outputs, bits=4, order=_AWQ_NIBBLE_OF_COLUMN)

    def fill(tensors: Tensors, weight: Stored, scale: Stored, zeros: Stored) -> None:
        _repack(tensors, weight, 4, lambda words: join_nibbles(unpack(words)).T)
        copy_scales(tensors[SCALE], scale)
        _copy_zero_points(tensors, unpack(zeros.values))

    record = weight_format("weight_only_int4", group_size, zero_points=True)
    return _gptq_like(record, fill, Component(beside("qweight"), 8, 1, _WORDS, is_in_out=True), 4)
