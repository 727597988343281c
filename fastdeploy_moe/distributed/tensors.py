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
        self._is_early_paddle = framework.__name__ == "paddle" and int(framework.version.minor) < 3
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
        bits = self._viewable(as_rows(x)).view(self.framework.int16)
        mixed = self.cast(bits, int32) * self.multipliers(bits.shape[1])
        sums = mixed.sum(1, dtype="int32" if self._is_early_paddle else int32)
        return self.cast(sums, int64).cumsum(0).sum()

    def join_columns(self, fields: Sequence[Tensor]) -> Tensor:
        """The bytes of matrices of any dtypes, side by side."""
        uint8 = self.framework.uint8
        return self.framework.concat([self._viewable(f).view(uint8) for f in fields], 1)

    def columns(self, rows: Tensor, start: int, stop: int, dtype: Any) -> Tensor:
        """One of the matrices that `join_columns` was given."""
        return self._from_bytes(self._viewable(rows[:, start:stop]), dtype)

    def _viewable(self, tensor: Tensor) -> Tensor:
        """In Paddle, a slice's view in elements of another size starts at the wrong address."""
        tensor = tensor.detach().contiguous()
        return tensor.clone() if getattr(tensor, "offset", 0) else tensor

    def _from_bytes(self, rows: Tensor, dtype: Any) -> Tensor:
        if self._is_early_paddle:
            # In Paddle 3.0 a view with wider elements ends the process. A narrower one works.
            width = rows.shape[1] // self.framework.empty([1], dtype).element_size()
            values = self.framework.empty([rows.shape[0], width], dtype)
            values.view(rows.dtype)[:] = rows
            return values
        if rows.shape[0] == 1:  # which counts as contiguous with a stride that may not suit dtype
            return rows.flatten().view(dtype).reshape([1, -1])
        return rows.view(dtype)


def count_tokens(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def as_rows(tensor: Tensor) -> Tensor:
    shape = tensor.shape
    return tensor if len(shape) == 2 else tensor.reshape([count_tokens(tensor), shape[-1]])
