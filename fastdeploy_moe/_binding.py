"""Hands a call to the binding for its tensors: Paddle's, or DLPack's for PyTorch and CuPy."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from . import _dlpack

Tensor = Any
Function = TypeVar("Function", bound=Callable[..., Any])

HAS_PADDLE = importlib.util.find_spec("paddle") is not None
if HAS_PADDLE:
    from . import _paddle
_PADDLE_TYPES = _paddle.TENSOR_TYPES if HAS_PADDLE else ()


def _graph_op(function: Function) -> Function:
    return _paddle.graph_op(function) if HAS_PADDLE else function


def untranslated(function: Function) -> Function:
    """For keyword-only arguments: Paddle 3.0's to_static loses their defaults in translation."""
    return _paddle.untranslated(function) if HAS_PADDLE else function


@_graph_op
def run(name: str, *arguments: Any) -> Any:
    return (_paddle if isinstance(arguments[0], _PADDLE_TYPES) else _dlpack).run(name, *arguments)


@_graph_op
def router_logits(x: Tensor, gate_weight: Tensor, gate_bias: Tensor | None = None) -> Tensor:
    """The product in float32. The framework may compute it, out of sight of the native checks."""
    on_paddle = isinstance(gate_weight, _PADDLE_TYPES)
    are_tensors = hasattr(x, "ndim") and hasattr(gate_weight, "ndim")
    if not are_tensors or isinstance(x, _PADDLE_TYPES) != on_paddle:
        raise TypeError(
            "x and gate_weight must be tensors of one framework, "
            f"but are {type(x).__name__} and {type(gate_weight).__name__}"
        )
    shape, gate_shape = list(x.shape), list(gate_weight.shape)
    if len(gate_shape) != 2:
        raise ValueError(f"gate_weight must have shape [H, E], but has {gate_shape}")
    if not str(gate_weight.dtype).lower().endswith("float32"):
        raise TypeError(f"gate_weight must be float32, but is {gate_weight.dtype}")
    if len(shape) not in (2, 3) or len({shape[-1], gate_shape[0]} - {-1}) > 1:
        raise ValueError(
            f"x must have shape [T, H] or [B, S, H] to fit gate_weight [H, E] = {gate_shape}, "
            f"but has {shape}"
        )
    if on_paddle:
        return _paddle.run("moe_router_logits", x, gate_weight, gate_bias)[0]
    logits = _dlpack.router_logits(x, gate_weight)
    return logits if gate_bias is None else logits + gate_bias


def errors_rename(**names: str) -> Callable[[Function], Function]:
    """For a function that calls ops: their errors name its arguments (the values), not theirs."""
    pattern = re.compile(rf"\b({'|'.join(names)})\b")

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def renaming(*arguments: Any, **keywords: Any) -> Any:
            try:
                return function(*arguments, **keywords)
            except (TypeError, ValueError) as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # not a mistyped keyword
                    error.args = (pattern.sub(lambda match: names[match[0]], str(error)),)
                raise

        return cast(Function, _graph_op(renaming))

    return decorate
