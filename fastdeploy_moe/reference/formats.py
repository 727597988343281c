"""The quantised formats: of stacks of [K,N] matrices, and of the rows that dispatch copies.

These are written apart from `fastdeploy_moe.formats`, so that each can test the other.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .arrays import Array

UNQUANTIZED = ("none", "None", "w16a16")
FP8_BLOCK = 128
FP8_MAX = 448
INTEGER_TILE = 64


def _spread(scale: Array, block: tuple[int, int], shape: tuple[int, ...]) -> Array:
    """One scale per element of [E,K,N], from one per block."""
    spread = scale.astype(np.float64).repeat(block[1], axis=2).repeat(block[0], axis=1)
    return spread[:, : shape[1], : shape[2]]


def _fill_blocks(
    weight: Array, block: tuple[int, int], limit: int, scale_dtype: np.dtype
) -> tuple[Array, Array]:
    """Unrounded values and their scales, such that each block's largest value is `limit`."""
    _, inputs, outputs = weight.shape
    values = weight.astype(np.float64)
    peaks = np.maximum.reduceat(np.abs(values), np.arange(0, inputs, block[0]), axis=1)
    peaks = np.maximum.reduceat(peaks, np.arange(0, outputs, block[1]), axis=2)
    scale = (peaks / limit).astype(scale_dtype)
    divisor = _spread(scale, block, weight.shape)
    return np.clip(values / np.where(divisor == 0, 1, divisor), -limit, limit), scale


def _round_half_away(values: Array) -> Array:
    return np.trunc(values + np.copysign(0.5, values))


def _by_group(per_group: Array, shape: tuple[int, ...]) -> Array:
    """One number per element of [E,K,N], from [E,N] or from [E,ceil(K/g),N]."""
    per_group = per_group.reshape(len(per_group), -1, shape[2])
    inputs, groups = shape[1], per_group.shape[1]
    size = next(size for size in (16, 32, 64, 128, inputs) if -(-inputs // size) == groups)
    return _spread(per_group, (size, 1), shape)


def _by_column(scale: Array, outputs: int) -> Array:
    """[E,1,N], from one scale for each matrix, each half or each column."""
    scale = scale.reshape(len(scale), 1, -1).astype(np.float64)
    return scale.repeat(outputs // scale.shape[2], axis=2)


@dataclass(frozen=True)
class Tiles:
    """weight_quantize interleaves unsigned codes, in tiles of 64 inputs by a few outputs.

    The axes are (expert, k / 64, the digits of k mod 64..., n / columns, n mod columns).
    """

    bits: int
    digits: tuple[int, ...]  # their ranges
    columns: int  # of a tile
    order: tuple[int, ...]  # in which the axes are stored

    def _sizes(self, shape: tuple[int, ...]) -> Array:
        experts, inputs, outputs = shape
        if outputs % self.columns:
            raise ValueError(f"N must be a multiple of {self.columns}, but is {outputs}")
        tiles = inputs // INTEGER_TILE
        return np.array((experts, tiles, *self.digits, outputs // self.columns, self.columns))

    def pack(self, codes: Array) -> Array:
        codes = np.pad(
            codes.astype(np.uint8), [(0, 0), (0, -codes.shape[1] % INTEGER_TILE), (0, 0)]
        )
        stored: Array = codes.reshape(self._sizes(codes.shape)).transpose(self.order).ravel()
        if self.bits == 4:
            stored = stored[0::2] | stored[1::2] << 4
        return stored.view(np.int8).reshape(len(codes), -1, codes.shape[1])

    def unpack(self, weight: Array) -> Array:
        stored = weight.view(np.uint8)
        if self.bits == 4:
            stored = np.stack([stored & 15, stored >> 4], axis=-1)
        experts, _, inputs = weight.shape
        shape = (experts, inputs, stored.size // (experts * inputs))
        tiles = stored.reshape(self._sizes(shape)[list(self.order)])
        return tiles.transpose(np.argsort(self.order)).reshape(shape)


BYTES = Tiles(8, (4, 2, 8), 2, (0, 5, 1, 6, 2, 4, 3))
NIBBLES = Tiles(4, (2, 4, 4, 2), 4, (0, 6, 1, 7, 2, 4, 5, 3))


@dataclass(frozen=True)
class Integers:
    tiles: Tiles

    def pack(self, values: Array) -> Array:
        return self.tiles.pack(values + np.int16(2 ** (self.tiles.bits - 1)))

    def unpack(self, weight: Array) -> Array:
        return self.tiles.unpack(weight) - 2.0 ** (self.tiles.bits - 1)

    def scales(self, scale: Array, shape: tuple[int, ...]) -> Array:
        return _by_group(scale, shape)

    def quantize(self, weight: Array, group_size: int) -> tuple[Array, Array]:
        block = (weight.shape[1] if group_size == -1 else group_size, 1)
        values, scale = _fill_blocks(weight, block, 2 ** (self.tiles.bits - 1) - 1, weight.dtype)
        return self.pack(_round_half_away(values)), scale[:, 0] if group_size == -1 else scale


@dataclass(frozen=True)
class Fp4:
    group_size: int
    scale_dtype: type

    def pack(self, values: Array) -> Array:
        return NIBBLES.pack(values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8))

    def unpack(self, weight: Array) -> Array:
        return NIBBLES.unpack(weight).view(ml_dtypes.float4_e2m1fn).astype(np.float64)

    def scales(self, scale: Array, shape: tuple[int, ...]) -> Array:
        return _spread(scale.view(self.scale_dtype), (self.group_size, 1), shape)


class Fp8:
    block = (FP8_BLOCK, FP8_BLOCK)

    def pack(self, values: Array) -> Array:
        return values.swapaxes(1, 2).astype(ml_dtypes.float8_e4m3fn, order="C")

    def unpack(self, weight: Array) -> Array:
        return weight.astype(np.float64).swapaxes(1, 2)

    def scales(self, scale: Array, shape: tuple[int, ...]) -> Array:
        if scale.ndim < 3 or scale.shape[1:] == (shape[2], 1):
            return _by_column(scale, shape[2])
        return _spread(scale.swapaxes(1, 2), self.block, shape)

    def quantize(self, weight: Array, group_size: int) -> tuple[Array, Array]:
        block = (weight.shape[1], 1) if group_size == -1 else self.block
        values, scale = _fill_blocks(weight, block, FP8_MAX, np.dtype(np.float32))
        return self.pack(values), np.ascontiguousarray(scale.swapaxes(1, 2))


CODECS: dict[str, Integers | Fp4 | Fp8] = {
    "weight_only_int8": Integers(BYTES),
    "weight_only_int4": Integers(NIBBLES),
    "mxfp4": Fp4(32, ml_dtypes.float8_e8m0fnu),
    "nvfp4": Fp4(16, ml_dtypes.float8_e4m3fn),
    "weight_only_fp8": Fp8(),
    "block_wise_fp8": Fp8(),
}


def _codec(quant_method: str) -> Integers | Fp4 | Fp8:
    if quant_method not in CODECS:
        raise ValueError(f"quant_method must be one of {tuple(CODECS)}, but is {quant_method!r}")
    return CODECS[quant_method]


def pack(values: Array, quant_method: str) -> Array:
    """The stored form of the quantised values [E,K,N]."""
    return _codec(quant_method).pack(values)


def unpack(weight: Array, quant_method: str) -> Array:
    """The quantised values [E,K,N] of a stored weight, in float64, with any that fill up K."""
    return _codec(quant_method).unpack(weight)


def quantize(weight: Array, quant_method: str, group_size: int = -1) -> tuple[Array, Array]:
    """Integers or FP8 and their scales, for matrices [E,K,N]. A block's largest value fills it."""
    codec = _codec(quant_method)
    if isinstance(codec, Fp4):
        raise ValueError(f"{quant_method} has no single rule of rounding: use quantize_experts")
    return codec.quantize(weight, FP8_BLOCK if quant_method == "block_wise_fp8" else group_size)


def dequantize(
    weight: Array,
    scale: Array | None,
    quant_method: str,
    *,
    zero_point: Array | None = None,
    global_scale: Array | None = None,
    inputs: int | None = None,
) -> Array:
    """The float64 matrices [E,K,N] that a stored weight stands for.

    `inputs` is K. It is needed for 4-bit weights if K is not a multiple of 64.
    """
    if quant_method in UNQUANTIZED:
        return weight.astype(np.float64)
    if scale is None:
        raise ValueError(f"quant_method '{quant_method}' needs a scale, but it is None")
    values = unpack(weight, quant_method)[:, :inputs]
    if zero_point is not None:
        values -= _by_group(zero_point, values.shape)
    if global_scale is not None:
        values *= _by_column(global_scale, values.shape[2])
    return np.asarray(values * _codec(quant_method).scales(scale, values.shape))


def quantize_rows(rows: Array, scales: Array, moe_quant_type: str) -> Array:
    """The op defines these products in float32, so its output can be matched bit for bit."""
    limit = np.float32({"w4a8": 127, "w4afp8": FP8_MAX}[moe_quant_type])
    scaled = np.clip((limit * scales)[:, None] * rows.astype(np.float32), -limit, limit)
    if moe_quant_type == "w4afp8":
        return scaled.astype(ml_dtypes.float8_e4m3fn)
    return _round_half_away(np.nan_to_num(scaled).astype(np.float64)).astype(np.int8)
