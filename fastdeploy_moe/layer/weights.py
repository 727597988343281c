"""The layer's parameters, and their conversion to and from NumPy."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from .._arrays import Array, aligned_empty
from .._bindings import Tensor
from .._bindings.paddle_private import Parameter, has_values, share_memory, tensor_sharing
from ..checkpoints.readers import Stored, copy_floats
from ..config import PARAMETERS
from ..formats import TensorSpec
from .fitting import CARRIERS, check_state, spec_of

_FP8 = "float8_e4m3fn"


def to_array(tensor: Tensor) -> Array:
    """A copy in the tensor's own dtype. `.numpy()` gives bfloat16 and FP8 as integers."""
    array: Array = tensor.numpy().view(spec_of(tensor).dtype)
    return array


def as_array(tensor: Tensor) -> Array:
    """For reading. On the CPU it is the tensor's own memory."""
    if not has_values(tensor):
        raise ValueError("a parameter that was made under LazyGuard has not been initialised")
    tensor, size = tensor.detach().cpu(), tensor.element_size()
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.get_strides()),
        "typestr": f"<u{size}",
    }
    memory = SimpleNamespace(__array_interface__=interface, owner=tensor)
    return np.asarray(memory).view(np.dtype(spec_of(tensor).dtype))


def to_tensor(array: Array, place: Any = None) -> Tensor:
    """On `place`, by default Paddle's current device. On the CPU it shares the array's memory."""
    name = array.dtype.name
    array = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    tensor = tensor_sharing(array.view(CARRIERS.get(name, name)), place)
    return tensor.view(name) if name == _FP8 else tensor


def view_as_tensor(array: Array) -> Tensor:
    """As `to_tensor`, but a stack of transposed matrices stays one."""
    if array.ndim == 3 and not array.flags.c_contiguous:
        with paddle.amp.auto_cast(False):
            return to_tensor(array.swapaxes(1, 2)).transpose([0, 2, 1])
    return to_tensor(array)


def make_contiguous(weight: Tensor) -> None:
    """Gives a stack of matrices new memory, unless it is contiguous. Faster than Paddle's copy."""
    if not weight.is_contiguous():
        source = as_array(weight)
        target = aligned_empty(source.shape, source.dtype)
        for matrix, values in zip(target, source, strict=True):
            copy_floats(matrix, Stored(weight.name, values))
        share_memory(to_tensor(target, weight.place), weight)


class Weight(Parameter):
    """A parameter that survives pickling, copying and loading in any dtype, with any Paddle 3."""

    @classmethod
    def holding(cls, tensor: Tensor) -> Any:
        # Only through a trainable weight does backward() reach the ops, which then refuse it.
        weight = cls(list(tensor.shape), tensor.dtype, trainable=paddle.is_floating_point(tensor))
        share_memory(tensor, weight)
        return weight

    @classmethod
    def _restore(cls, array: Array, stop_gradient: bool, place: Any = None) -> Any:
        return cls.from_tensor(to_tensor(array, place), trainable=not stop_gradient)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._restore, (to_array(self), self.stop_gradient)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if has_values(self):
            return self._restore(to_array(self), self.stop_gradient, self.place)
        lazy = type(self)(self.shape, self.dtype, trainable=self.trainable)
        lazy.__dict__.update(copy.deepcopy(vars(self), memo))
        return lazy

    def set_value(self, value: Any) -> None:
        if self.dtype != paddle.float8_e4m3fn:
            carried = isinstance(value, np.ndarray) and value.dtype.name == "bfloat16"
            super().set_value(value.view(np.uint16) if carried else value)
            return
        # paddle.save writes FP8 as int8, and in Paddle 3.0 the inherited method makes it int8 too.
        array = to_array(value) if isinstance(value, paddle.Tensor) else value
        if array.dtype.name not in (_FP8, CARRIERS[_FP8]) or [*array.shape] != [*self.shape]:
            raise ValueError(f"value must be FP8 {self.shape}, but is {array.dtype} {array.shape}")
        self.copy_(to_tensor(array.view(_FP8), self.place if has_values(self) else None), True)

    def distributed_target(self, key: str, targets: Mapping[str, Any], saved: Any) -> Any:
        if not self.is_dist():
            prefix = key.removesuffix(key.rpartition(".")[2])
            keys = {name: prefix + name for name in (*PARAMETERS, key.removeprefix(prefix))}
            check_state(
                {name: spec_of(targets[key]) for name, key in keys.items() if key in targets},
                {name: TensorSpec(*saved[key]) for name, key in keys.items() if key in saved},
            )
        # The file has FP8 as int8, which the load would make this parameter's dtype.
        is_fp8 = self.dtype == paddle.float8_e4m3fn
        return self.detach().view(CARRIERS[_FP8]) if is_fp8 and has_values(self) else self


class PinnedWeight(Weight):
    """A parameter that keeps its dtype when the layer is cast: the router's, or a quantised one."""

    keeps_dtype = True


class _Zeros(paddle.nn.initializer.Initializer):
    """For any dtype. On the CPU, it touches no memory."""

    def forward(self, weight: Any, block: Any = None) -> None:
        shape, dtype = spec_of(weight)
        share_memory(to_tensor(aligned_empty(shape, np.dtype(dtype), np.zeros)), weight)


def new_weight(name: str, spec: TensorSpec, dtype: str, is_quantized: bool) -> Any:
    """With its first values, or under `LazyGuard` with the means to make them."""
    # The router starts with no preference among experts, and a matrix keeps its input's variance.
    if is_quantized or name == "gate_bias":
        weight = Weight(list(spec.shape), spec.dtype or dtype)
        weight.trainable = paddle.is_floating_point(weight)
        _Zeros()(weight)
        return weight
    bound = (3 / spec.shape[-2]) ** 0.5 if name.endswith("weight") else 0.01
    uniform = paddle.nn.initializer.Uniform(-bound, bound)
    return paddle.create_parameter(spec.shape, spec.dtype or dtype, default_initializer=uniform)
