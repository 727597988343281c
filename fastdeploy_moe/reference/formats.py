"""The quantised formats: of stacks of [K,N] matrices, and of the rows that dispatch copies."""

import ml_dtypes
import numpy as np

from .arrays import Array

UNQUANTIZED = ("none", "None", "w16a16")
FP8_BLOCK = 128
FP8_MAX = 448
INTEGER_MAX = {"weight_only_int8": 127, "weight_only_int4": 7}
INTEGER_TILE = 64

# weight_quantize interleaves tiles of 64 inputs by a few outputs. Seen as axes
# (expert, k / 64, the digits of k mod 64..., n / columns, n mod columns), each format gives the
# digits' ranges, the columns of a tile, and the order in which the axes are stored.
INTERLEAVING = {
    "weight_only_int8": ((4, 2, 8), 2, (0, 5, 1, 6, 2, 4, 3)),
    "weight_only_int4": ((2, 4, 4, 2), 4, (0, 6, 1, 7, 2, 4, 5, 3)),
}


def _tile_axes(shape: tuple[int, ...], quant_method: str) -> tuple[Array, Array]:
    experts, inputs, outputs = shape
    digits, columns, order = INTERLEAVING[quant_method]
    if inputs % INTEGER_TILE or outputs % columns:
        raise ValueError(
            f"{quant_method} needs K to be a multiple of {INTEGER_TILE} and N of {columns}, "
            f"but K = {inputs} and N = {outputs}"
        )
    sizes = (experts, inputs // INTEGER_TILE, *digits, outputs // columns, columns)
    return np.array(sizes), np.array(order)


def pack(values: Array, quant_method: str) -> Array:
    """The stored form of the quantised values [E,K,N]."""
    if quant_method == "block_wise_fp8":
        return values.swapaxes(1, 2).astype(ml_dtypes.float8_e4m3fn, order="C")
    sizes, order = _tile_axes(values.shape, quant_method)
    offset = INTEGER_MAX[quant_method] + 1
    tiles = (values + np.int16(offset)).astype(np.uint8).reshape(sizes)
    stored: Array = tiles.transpose(order).ravel()
    if quant_method == "weight_only_int4":
        stored = stored[0::2] | stored[1::2] << 4
    return stored.view(np.int8).reshape(len(values), -1, values.shape[1])


def unpack(weight: Array, quant_method: str) -> Array:
    """The quantised values [E,K,N] of a stored weight, in float64."""
    if quant_method == "block_wise_fp8":
        return weight.astype(np.float64).swapaxes(1, 2)
    stored = weight.view(np.uint8)
    if quant_method == "weight_only_int4":
        stored = np.stack([stored & 15, stored >> 4], axis=-1)
    experts, _, inputs = weight.shape
    shape = (experts, inputs, stored.size // (experts * inputs))
    sizes, order = _tile_axes(shape, quant_method)
    values = stored.reshape(sizes[order]).transpose(np.argsort(order)).reshape(shape)
    return values - (INTEGER_MAX[quant_method] + 1.0)


def _spread(scale: Array, block: tuple[int, int], shape: tuple[int, ...]) -> Array:
    """One scale per element of [E,K,N], from one per block."""
    spread = scale.astype(np.float64).repeat(block[1], axis=2).repeat(block[0], axis=1)
    return spread[:, : shape[1], : shape[2]]


def _round_half_away(values: Array) -> Array:
    return np.trunc(values + np.copysign(0.5, values))


def quantize_rows(rows: Array, scales: Array, moe_quant_type: str) -> Array:
    """The op defines these products in float32, so its output can be matched bit for bit."""
    limit = np.float32({"w4a8": 127, "w4afp8": FP8_MAX}[moe_quant_type])
    scaled = np.clip((limit * scales)[:, None] * rows.astype(np.float32), -limit, limit)
    if moe_quant_type == "w4afp8":
        return scaled.astype(ml_dtypes.float8_e4m3fn)
    return _round_half_away(np.nan_to_num(scaled).astype(np.float64)).astype(np.int8)


def quantize(weight: Array, quant_method: str, group_size: int = -1) -> tuple[Array, Array]:
    """The stored weight and the scales for matrices [E,K,N]. A block's largest value fills it."""
    fp8 = quant_method == "block_wise_fp8"
    _, inputs, outputs = weight.shape
    block = (FP8_BLOCK, FP8_BLOCK) if fp8 else (inputs if group_size == -1 else group_size, 1)
    limit = FP8_MAX if fp8 else INTEGER_MAX[quant_method]

    values = weight.astype(np.float64)
    peaks = np.maximum.reduceat(np.abs(values), np.arange(0, inputs, block[0]), axis=1)
    peaks = np.maximum.reduceat(peaks, np.arange(0, outputs, block[1]), axis=2)
    scale = (peaks / limit).astype(np.float32 if fp8 else weight.dtype)
    divisor = _spread(scale, block, weight.shape)
    values = np.clip(values / np.where(divisor == 0, 1, divisor), -limit, limit)
    if fp8:
        return pack(values, quant_method), np.ascontiguousarray(scale.swapaxes(1, 2))
    return pack(_round_half_away(values), quant_method), scale[:, 0] if group_size == -1 else scale


def dequantize(weight: Array, scale: Array | None, quant_method: str) -> Array:
    """The float64 matrices [E,K,N] that a stored weight stands for."""
    if quant_method in UNQUANTIZED:
        return weight.astype(np.float64)
    if scale is None:
        raise ValueError(f"quant_method '{quant_method}' needs a scale, but it is None")
    values = unpack(weight, quant_method)
    if quant_method == "block_wise_fp8":
        return values * _spread(scale.swapaxes(1, 2), (FP8_BLOCK, FP8_BLOCK), values.shape)
    scale = scale.reshape(len(scale), -1, scale.shape[-1])
    inputs, groups = values.shape[1], scale.shape[1]
    group_size = inputs if groups == 1 else 64 if groups * 64 == inputs else 128
    return values * _spread(scale, (group_size, 1), values.shape)
