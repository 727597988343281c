"""Tensor operations that Paddle and PyTorch both have. None of them waits for the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays import Array
from .._bindings import Tensor


class Tensors:
    """A framework on one device.

    Constants are uploaded on first use and never freed, because a CUDA graph keeps their addresses.
    """

    def __init__(self, framework: Any, upload: Callable[[Array], Tensor]) -> None:
        self.framework, self.upload = framework, upload
        self._cast = getattr(framework, "cast", framework.Tensor.to)
        self.constant = functools.cache(self._constant)
        self.blank = functools.cache(self._blank)
        self.multipliers = functools.cache(self._multipliers)

    def _constant(self, values: tuple[Any, ...], dtype: str) -> Tensor:
        return self.upload(np.array(values, dtype))

    def _blank(self, size: int) -> Tensor:
        """Bytes that read as the expert id -1."""
        return self.upload(np.full(size, 0xFF, np.uint8))

    def _multipliers(self, size: int) -> Tensor:
        """Odd int32 numbers that look random, the same in every process."""
        return self.upload(np.random.RandomState(0).randint(2**31, size=size, dtype=np.int32) | 1)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor if tensor.dtype == dtype else self._cast(tensor, dtype)

    def checksum(self, x: Tensor) -> Tensor:
        """An int64 that depends on every bit of x and on where it stands. It is exact, so it does
        not depend on the device or on the order of the sums."""
        int32, int64 = self.framework.int32, self.framework.int64
        bits = as_rows(x.detach()).contiguous().view(self.framework.int16)
        mixed = self.cast(bits, int32) * self.multipliers(bits.shape[1])
        return self.cast(mixed.sum(1, dtype=int32), int64).cumsum(0).sum()

    def join_columns(self, fields: Sequence[Tensor]) -> Tensor:
        """The bytes of matrices of any dtypes, side by side."""
        uint8 = self.framework.uint8
        return self.framework.concat([f.detach().contiguous().view(uint8) for f in fields], 1)

    def columns(self, rows: Tensor, start: int, stop: int, dtype: Any) -> Tensor:
        """One of the matrices that `join_columns` was given."""
        field = rows[:, start:stop].contiguous()
        if rows.shape[0] == 1:  # which is contiguous already, with a stride that may not suit dtype
            return field.flatten().view(dtype).reshape([1, -1])
        return field.view(dtype)


def count_tokens(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def as_rows(tensor: Tensor) -> Tensor:
    shape = tensor.shape
    return tensor if len(shape) == 2 else tensor.reshape([count_tokens(tensor), shape[-1]])
