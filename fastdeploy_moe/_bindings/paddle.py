"""Calls the custom ops, eagerly or while Paddle traces a graph."""

from __future__ import annotations

import functools
import importlib
import inspect
import numbers
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import paddle
from paddle import in_dynamic_mode, is_grad_enabled

from . import library, paddle_private, paddle_threads
from .paddle_autograd import refuse_gradients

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

    def exact_arguments(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        tensors, options = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        for name, tensor in zip(self.inputs, tensors, strict=True):
            _check_tensor(name, tensor)
        values = (
            _convert_option(name, option_type, value)
            for (name, option_type), value in zip(self.options, options, strict=True)
        )
        return (*tensors, *values)

    def add_to_graph(self, arguments: tuple[Any, ...]) -> Any:
        arguments = self.exact_arguments(arguments)
        tensors, values = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        for name, tensor in zip(self.inputs, tensors, strict=True):
            _warn_of_copies(name, tensor)
        shapes = [[] if tensor is None else list(tensor.shape) for tensor in tensors]
        self.check(shapes, [0 if t is None else int(t.dtype) for t in tensors], list(values))
        return self.run_through_paddle(arguments)

    def run_through_paddle(self, arguments: tuple[Any, ...]) -> Any:
        outputs = paddle_private.run_custom_op(self.name, *arguments)
        if not is_grad_enabled():  # which Paddle's entry for custom ops overlooks
            for output in outputs:
                output.stop_gradient = True
        return outputs


def _check_tensor(name: str, tensor: Any) -> None:
    if tensor is None:
        return
    if not isinstance(tensor, TENSOR_TYPES):
        kind = type(tensor)
        raise TypeError(f"{name} must be a Paddle tensor, but is {kind.__module__}.{kind.__name__}")
    if tensor.ndim == 0:  # Shape inference would take it for an absent input.
        raise ValueError(f"{name} must have at least one axis, but has shape []")


def _warn_of_copies(name: str, tensor: Any) -> None:
    """Only a tensor that a graph captures has strides to see. Paddle copies it ahead of the op."""
    captured = isinstance(tensor, paddle.Tensor) and not isinstance(tensor, paddle.pir.Value)
    if captured and name.endswith("_weight") and tensor.ndim == 3 and not tensor.is_contiguous():
        warnings.warn(
            f"Paddle will copy {name} each time that this graph runs, since it is a strided view. "
            "Give the contiguous tensor under it, in an ExpertWeights with layout='nk'.",
            stacklevel=2,
        )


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
paddle_threads.follow_paddle()
paddle_private.guard_traces_against_garbage()
# SOT must run this package's private modules as they are, even where it breaks its graph.
paddle_private.hide_from_sot(str(Path(__file__).parent.with_name("_")))


class _TracedValueError(ValueError, TypeError):
    """SOT hides errors in its own, except a TypeError: then it makes the call eagerly instead."""


def _surviving_errors(function: Function) -> Function:
    """An error in a trace reaches the caller as it is, and leaves Paddle able to trace again."""

    @functools.wraps(function)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if paddle_private.in_to_static_mode():
                paddle_private.keep_failed_program()
            elif isinstance(error, ValueError) and not in_dynamic_mode():
                raise _TracedValueError(*error.args) from None
            raise

    vars(traced)["__signature__"] = inspect.signature(function)  # where to_static looks for it
    return cast(Function, traced)


def call_on_graph_values(function: Function) -> Function:
    """Has both modes of to_static call `function` instead of translating it."""
    paddle_private.add_to_sot_api(function)
    paddle.jit.not_to_static(function)
    return function


def graph_op(function: Function) -> Function:
    """For a function that to_static is to call on graph values, and that may raise."""
    return call_on_graph_values(_surviving_errors(function))


_add_to_graph = _surviving_errors(_Op.add_to_graph)


def run(name: str, arguments: tuple[Any, ...]) -> Any:
    op = _OPS[name]
    if not in_dynamic_mode():
        return _add_to_graph(op, arguments)
    record = refuse_gradients if is_grad_enabled() else None
    if outputs := op.try_run(arguments, record):
        return outputs
    arguments = op.exact_arguments(arguments)
    # What is still declined holds a distributed tensor, which Paddle's entry takes apart.
    return op.try_run(arguments, record) or op.run_through_paddle(arguments)


@graph_op
def match_dtype(x: Any, like: Any) -> Any:
    """Requires x to have a weight's dtype. Under AMP, which passes custom ops by, casts it."""
    if not isinstance(x, TENSOR_TYPES):
        raise TypeError(f"x must be a Paddle tensor, but is {type(x).__name__}")
    if x.dtype == like.dtype:
        return x
    if not paddle_private.amp_is_on():
        raise TypeError(f"x must be {like.dtype} like the layer, but is {x.dtype}")
    return x.astype(like.dtype)
