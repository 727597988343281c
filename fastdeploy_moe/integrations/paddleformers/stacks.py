"""Gives the ops a block's experts as [E,...] tensors, with no second copy of them."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.utils.dlpack import from_dlpack, to_dlpack

from ..._bindings import Tensor
from ..._bindings.paddle_private import (
    buffer_table,
    eagerly,
    has_values,
    nested_parameters,
    share_memory,
)
from ...activations import Activation
from ...experts import ExpertWeights

_serial = itertools.count()


def _set_by_strides(reference: Any, value: Any) -> None:
    """Given an array, `set_value` ignores strides, and a traced graph would read it scrambled."""
    parameter = reference()
    if isinstance(value, np.ndarray):
        value = paddle.to_tensor(value, place=parameter.place)
    type(parameter).set_value(parameter, value)


class Stack:
    """One tensor, whose slices are the memory of the same parameter of each expert.

    The parameters stay the model's own, so what writes to them writes to the stack. A cast, a move
    or a loader may give them other memory instead. That is noticed, and they are gathered again.
    """

    def __init__(self, linears: Sequence[str], name: str, transposed: bool = False) -> None:
        self.linears, self.name, self.transposed = linears, name, transposed
        self._tensor: Tensor = None
        self._whereabouts: Any = None

    def __reduce__(self) -> Any:  # a copy gathers the parameters of the copied model
        return Stack, (self.linears, self.name, self.transposed)

    def parts(self, mlps: Sequence[Any]) -> list[Tensor]:
        """Raises ValueError unless they can be stacked."""
        for mlp in mlps:
            for name in self.linears:
                if type(linear := getattr(mlp, name)) is not paddle.nn.Linear:
                    raise ValueError(f"{name} must be a Linear, but is a {type(linear).__name__}")
        parts = nested_parameters(mlps, self.linears, self.name)
        if all(part is None for part in parts):
            return []
        label = f"{self.linears[0]}.{self.name}"
        if any(part is None or not has_values(part) or part.is_dist() for part in parts):
            raise ValueError(f"{label} is missing from an expert, uninitialised or distributed")
        if len({(tuple(part.shape), part.dtype, str(part.place)) for part in parts}) > 1:
            raise ValueError(f"the experts' {label} differ in shape, dtype or device")
        if len(set(map(id, parts))) < len(parts):
            raise ValueError(f"several experts have the same tensor for {label}")
        return parts

    def blank(self, mlps: Sequence[Any]) -> Tensor:
        """A tensor like the stack. The model is left alone."""
        if not (parts := self.parts(mlps)):
            return None
        rows, *rest = parts[0].shape[:: -1 if self.transposed else 1]
        with paddle.device_guard(parts[0].place):
            return paddle.empty([len(mlps), len(self.linears) * rows, *rest], parts[0].dtype)

    def current(self, mlps: Sequence[Any]) -> Tensor:
        if self._locate(mlps) != self._whereabouts:
            with eagerly(), paddle.no_grad(), paddle.amp.auto_cast(False):
                self._gather(mlps)
            self._whereabouts = self._locate(mlps)
        return self._tensor

    def _locate(self, mlps: Sequence[Any]) -> Any:
        parts = nested_parameters(mlps, self.linears, self.name)
        # A loader may rewrite a transposed parameter where it lies, as a contiguous one.
        return [part if part is None else (part.data_ptr(), part.is_contiguous()) for part in parts]

    def _gather(self, mlps: Sequence[Any]) -> None:
        known, self._tensor, self._whereabouts = self._tensor, None, None
        if known is not None:
            share_memory(paddle.empty([0], known.dtype), known)  # frees it first
        if (stack := self.blank(mlps)) is None:
            return
        parts = self.parts(mlps)
        slots = stack.reshape([len(parts), -1, *stack.shape[2:]])
        for index, part in enumerate(parts):
            # The numpy() of a plain slice would copy the whole stack.
            slot = from_dlpack(to_dlpack(slots[index]))
            paddle.assign(part.t().contiguous() if self.transposed else part, slot)
            share_memory(slot.t() if self.transposed else slot, part)
            if self.transposed:
                part.set_value = functools.partial(_set_by_strides, weakref.ref(part))
        if known is None:  # A graph stores tensors by name, and in a trace Paddle's own repeat.
            stack.name = f"fastdeploy_moe_stack_{next(_serial)}"
        else:  # a graph may refer to that tensor
            share_memory(stack, known)
        self._tensor = stack if known is None else known
        ctypes.CDLL(None).malloc_trim(0)  # or glibc keeps the parts' old memory for itself


def _hold_for_export(layer: Any, stacks: dict[str, Tensor]) -> None:
    """`paddle.jit.save` needs a layer to hold them. Before a trace, casts would only copy them."""
    held = buffer_table(layer)
    for name, stack in stacks.items():
        if held.get(name, stack) is not stack:  # in a copy of a layer that was traced
            delattr(layer, name)
        if stack is not None and name not in held and not paddle.in_dynamic_mode():
            layer.register_buffer(name, stack, persistable=False)


class ListedExperts:
    """Experts that are one MLP each."""

    def __init__(self, mlp: Any, activation: Activation) -> None:
        # Separate gate and up matrices each stay in one piece only if the stack is [E,N,K].
        transposed = not mlp.fuse_up_gate
        first = ("gate_proj", "up_proj") if transposed else (mlp.gate_up_proj_name,)
        self.activation, self.layout = activation, "nk" if transposed else "kn"
        self.stacks = {
            "up_gate_proj_weight": Stack(first, "weight", transposed),
            "down_proj_weight": Stack(("down_proj",), "weight", transposed),
            "up_gate_proj_bias": Stack(first, "bias"),
            "down_proj_bias": Stack(("down_proj",), "bias"),
        }

    def weights(self, experts: Any, blank: bool = False) -> ExpertWeights:
        mlps, get = mlps_of(experts), Stack.blank if blank else Stack.current
        tensors = {field: get(stack, mlps) for field, stack in self.stacks.items()}
        if not blank:
            _hold_for_export(experts, tensors)
        return ExpertWeights(**tensors, activation=self.activation, layout=self.layout)


class StackedExperts:
    """A `MoeExperts`, whose parameters are what the ops take."""

    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    def weights(self, experts: Any, blank: bool = False) -> ExpertWeights:
        return ExpertWeights(
            experts.gate_up_proj,
            experts.down_proj,
            up_gate_proj_bias=getattr(experts, "gate_up_proj_bias", None),
            down_proj_bias=getattr(experts, "down_proj_bias", None),
            activation=self.activation,
        )


def mlps_of(experts: Any) -> list[Any]:
    return list(experts) if isinstance(experts, paddle.nn.LayerList) else [experts]
