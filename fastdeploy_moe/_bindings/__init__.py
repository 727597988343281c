"""Hands a call to the binding for its tensors: Paddle's, or DLPack's for PyTorch and CuPy."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from . import dlpack as _dlpack

Tensor = Any
Function = TypeVar("Function", bound=Callable[..., Any])

HAS_PADDLE = importlib.util.find_spec("paddle") is not None
if HAS_PADDLE:
    from . import paddle as _paddle
_PADDLE_TYPES = _paddle.TENSOR_TYPES if HAS_PADDLE else ()


def _graph_op(function: Function) -> Function:
    return _paddle.graph_op(function) if HAS_PADDLE else function


def untranslated(function: Function) -> Function:
    """For keyword-only arguments: Paddle 3.0's to_static loses their defaults in translation."""
    return _paddle.untranslated(function) if HAS_PADDLE else function


@_graph_op
def run(name: str, *arguments: Any) -> Any:
    return (_paddle if isinstance(arguments[0], _PADDLE_TYPES) else _dlpack).run(name, *arguments)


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
