"""Puts integer and 4-bit float codes in the order in which the kernels read them."""

from __future__ import annotations

import numpy as np

from ._arrays import Array

TILE = 64  # so many inputs of a few neighbouring outputs are interleaved
# The order of each 16 bytes, by bits a code.
_BYTE_ORDER = {
    8: np.arange(16).reshape(2, 8).T.ravel(),
    4: np.arange(16).reshape(2, 2, 4).T.ravel(),
}
_HIGH_NIBBLES, _TO_NEXT_WORD = np.uint64(0xF0F0F0F0), np.uint64(28)


def join_nibbles(codes: Array) -> Array:
    """From uint8 [K,N] to [K/2,N], with the even input in the low nibble."""
    return np.asarray(codes[0::2] + codes[1::2] * np.uint8(16))


def interleave(rows: Array, bits: int) -> Array:
    """The layout of `paddle.nn.quant.weight_quantize`, from each output's bytes in a row."""
    outputs, size = rows.shape
    run = TILE * bits // 8
    filled = np.zeros((outputs, size + -size % run), np.uint8)
    filled[:, :size] = rows
    if bits == 4:  # Of each two 32-bit words, one takes the even inputs and one the odd ones.
        pairs = filled.view(np.uint64)
        moved = (pairs ^ pairs >> _TO_NEXT_WORD) & _HIGH_NIBBLES
        pairs ^= moved | moved << _TO_NEXT_WORD
    ordered = filled.reshape(-1, 16).take(_BYTE_ORDER[bits], axis=1)
    # The outputs take turns, in tiles of 128 bytes.
    tiles = ordered.reshape(outputs * run // 128, 128 // run, -1, run).swapaxes(1, 2)
    return tiles.reshape(outputs * bits // 8, -1).view(np.int8)
