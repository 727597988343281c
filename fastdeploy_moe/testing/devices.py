"""Moves NumPy arrays to and from the tensors of a framework on a device."""

from __future__ import annotations

import abc
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import Array
from .weights import is_transposed, map_arrays, memory_under

Tensor = Any


class Device(abc.ABC):
    """The CPU or the current GPU, through one framework."""

    framework_name: str

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu

    @functools.cached_property
    def framework(self) -> Any:
        return importlib.import_module(self.framework_name)

    @abc.abstractmethod
    def has_gpu(self) -> bool: ...

    @abc.abstractmethod
    def synchronize(self) -> None: ...

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], dtype: str) -> Tensor: ...

    @abc.abstractmethod
    def from_numpy(self, array: Array) -> Tensor:
        """A contiguous copy."""

    @abc.abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array: ...

    def tensor(self, array: Array) -> Tensor:
        """A copy. A transposed view of a stack of matrices stays one."""
        if is_transposed(array):
            return self.tensor(array.swapaxes(1, 2)).mT
        return self.from_numpy(array)

    def tensors(self, arguments: Any) -> Any:
        """A dict of arguments, or an `ExpertWeights`, with tensors in place of its arrays."""
        return map_arrays(self.tensor, arguments)


class TorchDevice(Device):
    framework_name = "torch"

    def has_gpu(self) -> bool:
        return bool(self.framework.cuda.is_available())

    def synchronize(self) -> None:
        if self.on_gpu:
            self.framework.cuda.synchronize()

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        torch = self.framework
        return torch.empty(
            shape, dtype=getattr(torch, dtype), device="cuda" if self.on_gpu else "cpu"
        )

    def from_numpy(self, array: Array) -> Tensor:
        tensor = self.empty(array.shape, array.dtype.name)
        if array.size == 0:
            return tensor
        if min(array.strides, default=0) < 0:
            array = array.copy()
        # The device spreads the view out, since random experts are far larger than their memory.
        memory = self.framework.from_numpy(memory_under(array).copy())
        if len(memory) < array.size:
            memory = memory.to(tensor.device)
        steps = [stride // array.itemsize for stride in array.strides]
        tensor.view(memory.dtype).copy_(memory.as_strided(array.shape, steps))
        return tensor

    def to_numpy(self, tensor: Tensor) -> Array:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        if tensor.numel() == 0:
            return np.empty(tensor.shape, dtype)
        flat = tensor.detach().contiguous().view(-1).view(self.framework.uint8)
        return np.asarray(flat.cpu().numpy().view(dtype).reshape(tensor.shape))


class PaddleDevice(Device):
    framework_name = "paddle"

    def has_gpu(self) -> bool:
        paddle = self.framework
        return bool(paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count())

    def synchronize(self) -> None:
        if self.on_gpu:
            self.framework.device.synchronize()

    @property
    def place(self) -> Any:
        return self.framework.CUDAPlace(0) if self.on_gpu else self.framework.CPUPlace()

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        self.framework.set_device("gpu" if self.on_gpu else "cpu")
        return self.framework.empty(shape, dtype)

    def from_numpy(self, array: Array) -> Tensor:
        # Paddle reads uint16 as bfloat16, and has no NumPy form of FP8.
        carrier = {"bfloat16": np.uint16, "float8_e4m3fn": np.uint8}.get(array.dtype.name)
        array = np.array(array.view(carrier or array.dtype), order="C")
        tensor = self.framework.to_tensor(array, place=self.place)
        return tensor.view("float8_e4m3fn") if carrier is np.uint8 else tensor

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.asarray(tensor.numpy().view(str(tensor.dtype).removeprefix("paddle.")))
