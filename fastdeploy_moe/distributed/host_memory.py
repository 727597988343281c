"""Passes values between NumPy and Paddle on the CPU, with as few of Paddle's calls as can be."""

from __future__ import annotations

import functools
import math
import threading
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import paddle

from .._arrays import Array, aligned_empty
from .._bindings import Tensor
from ..layer.weights import to_tensor

_CPU = paddle.CPUPlace()
_BFLOAT16, _UINT16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.uint16)
_MOST_KEPT_BYTES = 256 << 10


class Buffer(NamedTuple):
    """One piece of memory, for NumPy to fill or read and for Paddle to send or compute on."""

    array: Array
    tensor: Tensor  # of an array of records, the bytes


def buffer(role: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
    """Good until this thread next asks for the role. Its contents are arbitrary."""
    if math.prod(shape) * dtype.itemsize > _MOST_KEPT_BYTES:
        return _new_buffer(shape, dtype)
    return _kept_buffer(threading.get_ident(), role, shape, dtype)


def _new_buffer(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
    array = aligned_empty(shape, dtype)
    return Buffer(array, to_tensor(array.view(np.uint8) if dtype.names else array, _CPU))


@functools.lru_cache(128)
def _kept_buffer(thread: int, role: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
    return _new_buffer(shape, dtype)


def values_of(tensor: Tensor) -> Array:
    """A copy. Paddle gives bfloat16 as uint16, which no tensor of a call really has."""
    array: Array = tensor.numpy()
    return array.view(_BFLOAT16) if array.dtype == _UINT16 else array


def overwritten(tensor: Tensor, values: Array) -> Tensor:
    """An op's output with other values. It keeps its place in autograd, which refuses gradients."""
    if values.size:
        tensor.get_tensor().set(values.view(_UINT16) if values.dtype == _BFLOAT16 else values, _CPU)
    return tensor
