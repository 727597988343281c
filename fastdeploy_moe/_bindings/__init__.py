"""Hands a call to the binding for its tensors: Paddle's, or DLPack's for PyTorch and CuPy.

Nothing here imports a framework. Paddle's binding is attached when the program imports Paddle,
before or after this package, because a graph can be loaded only once the ops are registered.
"""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, TypeVar

from . import dlpack as _dlpack
from . import library
from .after_import import AfterImport

Tensor = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_paddle_types: tuple[type, ...] = ()
_untranslated: list[Callable[..., Any]] = []


def run(name: str, *arguments: Any) -> Any:
    # The second argument decides too, so that Paddle's binding can name a wrong first one.
    if isinstance(arguments[0], _paddle_types) or isinstance(arguments[1], _paddle_types):
        return paddle_binding().run(name, arguments)
    return _dlpack.run(name, arguments)


def untranslated(function: Function) -> Function:
    """For keyword-only arguments: Paddle 3.0's to_static loses their defaults in translation."""
    _untranslated.append(function)
    if paddle_binding.cache_info().currsize:
        sys.modules["paddle"].jit.not_to_static(function)
    return function


@functools.cache
def paddle_binding() -> Any:
    """Raises an ImportError with the cause if Paddle is absent, or is not the one built for."""
    try:
        importlib.import_module("paddle")
    except Exception as error:
        raise ImportError(f"this needs PaddlePaddle, which fails to import: {error}") from error
    library.expect_paddle_built_for()  # first, since another release may lack what the rest imports
    binding = importlib.import_module(f"{__name__}.paddle")
    binding.call_on_graph_values(run)
    return binding


def offer_paddle_class(package: str, module: str, name: str) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports a class that needs Paddle when it is asked for."""
    if PathFinder.find_spec("paddle"):
        sys.modules[package].__all__.append(name)

    def get(asked: str) -> Any:
        if asked != name:
            raise AttributeError(f"module '{package}' has no attribute '{asked}'")
        paddle_binding()
        found = getattr(importlib.import_module(module, package), name)
        setattr(sys.modules[package], name, found)
        return found

    return get


def last_kernel_choice() -> str:
    """Which kernels the calling thread's last op ran, and why. Empty before its first."""
    answers = [(0, "")]
    if f"{__name__}.paddle" in sys.modules:
        answers.append(library.last_choice())
    if kernels := sys.modules.get("fastdeploy_moe._dlpack_ops"):
        answers.append((kernels.last_op_time(), kernels.last_choice()))
    return max(answers)[1]


def _attach_to_paddle() -> None:
    global _paddle_types
    try:
        paddle = sys.modules["paddle"]
        _paddle_types = (paddle.Tensor,)  # so that a call raises the cause, if the rest fails
        _paddle_types = paddle_binding().TENSOR_TYPES
        for function in _untranslated:
            paddle.jit.not_to_static(function)
    except Exception as error:  # which must not stop a program that gives us no Paddle tensors
        warnings.warn(f"fastdeploy_moe cannot serve this Paddle: {error}", stacklevel=2)


if sys.modules.get("paddle"):
    _attach_to_paddle()
else:
    # Our own modules import Paddle too, and must be whole before the binding uses them.
    _names = ("paddle", f"{__name__}.paddle", f"{__name__}.paddle_private")
    sys.meta_path.insert(0, AfterImport(_names, _attach_to_paddle))
