"""Runs FastDeploy's method on this rank alone.

A probe never enters a collective. So each rank may prove what it likes, when it likes, and a rank
that serves a layer makes the same collectives as one that does not.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from .verdicts import Refused

ALL_REDUCE = "tensor_model_parallel_all_reduce"

_COMMUNICATING_MODULES = ("paddle.distributed.communication", "fastdeploy.distributed")
_COLLECTIVE = re.compile("all_?reduce|all_?gather|all_?to_?all|reduce_?scatter", re.IGNORECASE)


class _Thread(threading.local):
    is_probing = False


thread = _Thread()


class _Stopped(BaseException):
    """Not an Exception, which the method might catch in order to try another collective."""


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Refuses the method as it is about to enter a collective.

    A profile function sees every call of this thread and of no other, by whatever name the callee
    was imported, and native ones too.
    """
    previous: Any = sys.getprofile()
    thread.is_probing = True
    try:
        sys.setprofile(_stop_collectives)
        yield
        if sys.getprofile() is not _stop_collectives:  # Python drops one that has raised.
            raise _Stopped("a call whose failure it ignores")
    except _Stopped as stopped:
        raise Refused(f"it communicates through {stopped}") from None
    finally:
        sys.setprofile(previous if callable(previous) else None)
        thread.is_probing = False
        if hasattr(previous, "enable"):  # cProfile, which is not a function
            previous.enable()


def _stop_collectives(frame: types.FrameType, event: str, callee: Any) -> None:
    if event == "call":
        module, name = frame.f_globals.get("__name__") or "", frame.f_code.co_name
    elif event == "c_call":
        module, name = "", callee.__name__
    else:
        return
    if _communicates(module, name):
        raise _Stopped(name)


@functools.cache
def _communicates(module: str, name: str) -> bool:
    return module.startswith(_COMMUNICATING_MODULES) or bool(_COLLECTIVE.search(name))


def with_substitute(function: Any, substitute: Callable[..., Any]) -> Any:
    """A copy of the function that calls `substitute` where it would call the all-reduce."""
    if ALL_REDUCE not in function.__code__.co_names:
        return function
    names = function.__globals__ | {ALL_REDUCE: substitute}
    copy = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
