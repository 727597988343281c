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


@dataclass(frozen=True)
class Integers:
    """weight_quantize interleaves tiles of 64 inputs by a few outputs.

    The axes are (expert, k / 64, the digits of k mod 64..., n / columns, n mod columns).
    """

    bits: int
    digits: tuple[int, ...]  # their ranges
    columns: int  # of a tile
    order: tuple[int, ...]  # in which the axes are stored

    def _sizes(self, shape: tuple[int, ...]) -> Array:
        experts, inputs, outputs = shape
        if inputs % INTEGER_TILE or outputs % self.columns:
            raise ValueError(
                f"int{self.bits} needs K to be a multiple of {INTEGER_TILE} and N of "
                f"{self.columns}, but K = {inputs} and N = {outputs}"
            )
        tiles = inputs // INTEGER_TILE
        return np.array((experts, tiles, *self.digits, outputs // self.columns, self.columns))

    def pack(self, values: Array) -> Array:
        unsigned = (values + np.int16(2 ** (self.bits - 1))).astype(np.uint8)
        stored: Array = unsigned.reshape(self._sizes(values.shape)).transpose(self.order).ravel()
        if self.bits == 4:
            stored = stored[0::2] | stored[1::2] << 4
        return stored.view(np.int8).reshape(len(values), -1, values.shape[1])

    def unpack(self, weight: Array) -> Array:
        stored = weight.view(np.uint8)
        if self.bits == 4:
            stored = np.stack([stored & 15, stored >> 4], axis=-1)
        experts, _, inputs = weight.shape
        shape = (experts, inputs, stored.size // (experts * inputs))
        tiles = stored.reshape(self._sizes(shape)[list(self.order)])
        return tiles.transpose(np.argsort(self.order)).reshape(shape) - 2.0 ** (self.bits - 1)

    def quantize(self, weight: Array, group_size: int) -> tuple[Array, Array]:
        block = (weight.shape[1] if group_size == -1 else group_size, 1)
        values, scale = _fill_blocks(weight, block, 2 ** (self.bits - 1) - 1, weight.dtype)
        return self.pack(_round_half_away(values)), scale[:, 0] if group_size == -1 else scale

    def dequantize(self, weight: Array, scale: Array) -> Array:
        values, scale = self.unpack(weight), scale.reshape(len(scale), -1, scale.shape[-1])
        inputs, groups = values.shape[1], scale.shape[1]
        group_size = inputs if groups == 1 else 64 if groups * 64 == inputs else 128
        return values * _spread(scale, (group_size, 1), values.shape)


class BlockFp8:
    block = (FP8_BLOCK, FP8_BLOCK)

    def pack(self, values: Array) -> Array:
        return values.swapaxes(1, 2).astype(ml_dtypes.float8_e4m3fn, order="C")

    def unpack(self, weight: Array) -> Array:
        return weight.astype(np.float64).swapaxes(1, 2)

    def quantize(self, weight: Array, group_size: int) -> tuple[Array, Array]:
        values, scale = _fill_blocks(weight, self.block, FP8_MAX, np.dtype(np.float32))
        return self.pack(values), np.ascontiguousarray(scale.swapaxes(1, 2))

    def dequantize(self, weight: Array, scale: Array) -> Array:
        values = self.unpack(weight)
        return values * _spread(scale.swapaxes(1, 2), self.block, values.shape)


CODECS: dict[str, Integers | BlockFp8] = {
    "weight_only_int8": Integers(8, (4, 2, 8), 2, (0, 5, 1, 6, 2, 4, 3)),
    "weight_only_int4": Integers(4, (2, 4, 4, 2), 4, (0, 6, 1, 7, 2, 4, 5, 3)),
    "block_wise_fp8": BlockFp8(),
}


def _codec(quant_method: str) -> Integers | BlockFp8:
    if quant_method not in CODECS:
        raise ValueError(f"quant_method must be one of {tuple(CODECS)}, but is {quant_method!r}")
    return CODECS[quant_method]


def pack(values: Array, quant_method: str) -> Array:
    """The stored form of the quantised values [E,K,N]."""
    return _codec(quant_method).pack(values)


def unpack(weight: Array, quant_method: str) -> Array:
    """The quantised values [E,K,N] of a stored weight, in float64."""
    return _codec(quant_method).unpack(weight)


def quantize(weight: Array, quant_method: str, group_size: int = -1) -> tuple[Array, Array]:
    """The stored weight and the scales for matrices [E,K,N]. A block's largest value fills it."""
    return _codec(quant_method).quantize(weight, group_size)


def dequantize(weight: Array, scale: Array | None, quant_method: str) -> Array:
    """The float64 matrices [E,K,N] that a stored weight stands for."""
    if quant_method in UNQUANTIZED:
        return weight.astype(np.float64)
    if scale is None:
        raise ValueError(f"quant_method '{quant_method}' needs a scale, but it is None")
    return _codec(quant_method).dequantize(weight, scale)


def quantize_rows(rows: Array, scales: Array, moe_quant_type: str) -> Array:
    """The op defines these products in float32, so its output can be matched bit for bit."""
    limit = np.float32({"w4a8": 127, "w4afp8": FP8_MAX}[moe_quant_type])
    scaled = np.clip((limit * scales)[:, None] * rows.astype(np.float32), -limit, limit)
    if moe_quant_type == "w4afp8":
        return scaled.astype(ml_dtypes.float8_e4m3fn)
    return _round_half_away(np.nan_to_num(scaled).astype(np.float64)).astype(np.int8)
