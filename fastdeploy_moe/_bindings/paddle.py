"""Calls the custom ops, eagerly or while Paddle traces a graph."""

from __future__ import annotations

import functools
import importlib
import inspect
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import paddle
from paddle.base import core
from paddle.base.dygraph.base import in_to_static_mode
from paddle.framework import in_dynamic_mode
from paddle.jit.sot.utils.paddle_api_config import paddle_api_list

from . import library
from .paddle_private import keep_failed_program

Function = TypeVar("Function", bound=Callable[..., Any])

TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value)

_PREFIX = "fastdeploy_moe_"
# For each type of option: what a caller may pass, what Paddle takes, and its name in errors.
_OPTION_TYPES: dict[str, tuple[Any, type, str]] = {
    "bool": ((numbers.Integral, np.bool_), bool, "a bool"),
    "int64_t": (numbers.Integral, int, "an int"),
    "float": (numbers.Real, float, "a number"),
    "std::string": (str, str, "a string"),
}


class _Op:
    """A registered op, with the names that Paddle's own type errors leave out."""

    def __init__(self, name: str) -> None:
        registered = importlib.import_module("fastdeploy_moe._paddle_ops").RegisteredOp(name)
        self.name = name
        self.inputs = [declaration.partition("@")[0] for declaration in registered.inputs()]
        self.options = [declaration.split(": ") for declaration in registered.options()]
        self.try_run = registered.try_run
        self.check = registered.check

    def run_checked(self, arguments: tuple[Any, ...]) -> list[Any]:
        tensors, options = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        for name, tensor in zip(self.inputs, tensors, strict=True):
            _check_tensor(name, tensor)
        values = [
            _convert_option(name, option_type, value)
            for (name, option_type), value in zip(self.options, options, strict=True)
        ]
        if not in_dynamic_mode():
            shapes = [[] if tensor is None else list(tensor.shape) for tensor in tensors]
            self.check(shapes, [0 if t is None else int(t.dtype) for t in tensors], values)
        elif converted := self.try_run((*tensors, *values), core._has_grad()):
            return list(converted)
        outputs: list[Any] = paddle._C_ops._run_custom_op(self.name, *tensors, *values)
        if not core._has_grad():  # which Paddle's entry for custom ops overlooks
            for output in outputs:
                output.stop_gradient = True
        return outputs


def _check_tensor(name: str, tensor: Any) -> None:
    if tensor is None:
        return
    if not isinstance(tensor, TENSOR_TYPES):
        raise TypeError(f"{name} must be a Paddle tensor, but is {type(tensor).__name__}")
    if tensor.ndim == 0:  # Shape inference would take it for an absent input.
        raise ValueError(f"{name} must have at least one axis, but has shape []")


def _convert_option(name: str, option_type: str, value: Any) -> Any:
    accepted, exact, description = _OPTION_TYPES[option_type]
    if not isinstance(value, accepted) or (isinstance(value, bool) and exact is not bool):
        raise TypeError(f"{name} must be {description}, but is {type(value).__name__}")
    if exact is int and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, but is {value}")
    return exact(value)


_OPS = {
    name.removeprefix(_PREFIX): _Op(name)
    for name in library.load()
    if name.startswith(_PREFIX) and not name.endswith("_grad")
}


# SOT must run this package's private modules as they are, even where it breaks its graph.
core.eval_frame_skip_file_prefix((str(Path(__file__).parent.with_name("_")),))


class _TracedValueError(ValueError, TypeError):
    """SOT hides errors in its own, except a TypeError: then it makes the call eagerly instead."""


def untranslated(function: Function) -> Function:
    return cast(Function, paddle.jit.not_to_static(function))


def graph_op(function: Function) -> Function:
    """Has both modes of to_static call `function` on graph values instead of translating it."""

    @functools.wraps(function)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if in_to_static_mode():
                keep_failed_program()
            elif isinstance(error, ValueError) and not in_dynamic_mode():
                raise _TracedValueError(*error.args) from None
            raise

    vars(traced)["__signature__"] = inspect.signature(function)  # where to_static looks for it
    paddle_api_list.append(traced)
    return untranslated(cast(Function, traced))


def run(name: str, *arguments: Any) -> Any:
    op = _OPS[name]
    outputs = op.try_run(arguments, core._has_grad()) if in_dynamic_mode() else None
    if outputs is None:
        return op.run_checked(arguments)
    return outputs or paddle._C_ops._run_custom_op(op.name, *arguments)


@graph_op
def match_dtype(x: Any, like: Any) -> Any:
    """Requires x to have a weight's dtype. Under AMP, which passes custom ops by, casts it."""
    if not isinstance(x, TENSOR_TYPES):
        raise TypeError(f"x must be a Paddle tensor, but is {type(x).__name__}")
    if x.dtype == like.dtype:
        return x
    if core._get_amp_attrs()._amp_level == core.AmpLevel.O0:
        raise TypeError(f"x must be {like.dtype} like the layer, but is {x.dtype}")
    return x.astype(like.dtype)
