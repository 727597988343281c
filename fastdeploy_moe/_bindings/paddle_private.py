"""Keeps a later `to_static` trace from following Paddle's pointers into an earlier, freed one."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.jit.dy2static.pir_partial_program import RunnableProgram

_FAILED_PROGRAMS: list[Any] = []
_list_values = RunnableProgram._get_program_all_values


def keep_failed_program() -> None:
    """For an error raised in a trace. Paddle files a trace's parameters under its program's id()
    and clears them only on success, so a new program at that address would inherit them."""
    _FAILED_PROGRAMS.append(paddle.static.default_main_program())


def _list_values_without_garbage(program: Any) -> list[Any]:
    """Paddle's own list is caught in a reference cycle, and so can outlive a backward program that
    it points into. pybind11 then hands out its entries for new values at the same addresses."""
    in_cycle = _list_values(program)
    values = list(in_cycle)
    in_cycle.clear()
    return values


RunnableProgram._get_program_all_values = staticmethod(_list_values_without_garbage)
