"""The layer's parameters, and their conversion to and from NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase

from ._arrays import Array
from ._bindings import Tensor


def to_array(tensor: Tensor) -> Array:
    """A copy in the tensor's own dtype. `.numpy()` gives bfloat16 and FP8 as integers."""
    array: Array = tensor.numpy().view(str(tensor.dtype).removeprefix("paddle."))
    return array


def to_tensor(array: Array, place: Any = None) -> Tensor:
    """On `place`, by default Paddle's current device. On the CPU it shares the array's memory."""
    carrier = {"bfloat16": np.uint16, "float8_e4m3fn": np.int8}.get(array.dtype.name, array.dtype)
    array = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    tensor = paddle.base.core.eager.Tensor(
        value=array.view(carrier), place=paddle.CPUPlace(), zero_copy=True
    )
    place = place or paddle.framework._current_expected_place()
    if not tensor.place._equals(place):
        tensor = tensor._copy_to(place, True)
    return tensor.view("float8_e4m3fn") if array.dtype.name == "float8_e4m3fn" else tensor


class Weight(EagerParamBase):
    """A parameter that survives pickling and copying in any dtype, with any Paddle 3."""

    @classmethod
    def holding(cls, tensor: Tensor) -> Any:
        # Only through a trainable weight does backward() reach the ops, which then refuse it.
        return cls.from_tensor(tensor, trainable=paddle.is_floating_point(tensor))

    @classmethod
    def _restore(cls, array: Array, stop_gradient: bool, place: Any = None) -> Any:
        return cls.from_tensor(to_tensor(array, place), trainable=not stop_gradient)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._restore, (to_array(self), self.stop_gradient)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._restore(to_array(self), self.stop_gradient, self.place)


class PinnedWeight(Weight):
    """A parameter that keeps its dtype when the layer is cast: the router's, or a quantised one."""

    def _to(self, device: Any = None, dtype: Any = None, *rest: Any, **keywords: Any) -> Any:
        # An enclosing layer's astype() casts each parameter through this.
        return super()._to(device, None, *rest, **keywords)

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        return self.detach().to(*arguments, **keywords)

    def set_value(self, value: Any) -> None:
        if self.dtype != paddle.float8_e4m3fn:
            super().set_value(value)
            return
        # paddle.save writes FP8 as int8, and in Paddle 3.0 the inherited method makes it int8 too.
        array = to_array(value) if isinstance(value, paddle.Tensor) else value
        if array.dtype.name not in ("int8", "float8_e4m3fn") or [*array.shape] != [*self.shape]:
            raise ValueError(f"value must be FP8 {self.shape}, but is {array.dtype} {array.shape}")
        self.copy_(to_tensor(array.view("float8_e4m3fn"), self.place), True)
