"""Makes backward() raise at an eager call, where it would take the outputs for constants.

Paddle turns any error from Python's side of a backward pass into an OSError. So the outputs hang
on the output of the op `link`, whose own gradient op raises NotImplementedError.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from .paddle_private import run_custom_op


class _HangOnLinks(paddle.autograd.PyLayer):
    # Given the outputs themselves, Paddle would take them for inputs that were changed in place.
    @staticmethod
    def forward(context: Any, get_outputs: Callable[[], list[Any]], *links: Any) -> list[Any]:
        context.links = len(links)
        return get_outputs()

    @staticmethod
    def backward(context: Any, *_: Any) -> tuple[Any, ...]:
        return (paddle.to_tensor([0.0], "float32", paddle.CPUPlace()),) * context.links


def _link_to(source: Any) -> Any:
    if not source.is_contiguous():  # Paddle's entry would copy it
        source = source[(0,) * source.ndim]
    return run_custom_op("fastdeploy_moe_link", source)[0]


@functools.cache
def _link_for_parameters() -> Any:
    """A link takes longer to make than a small op to run, so all parameters share one."""
    return _link_to(paddle.to_tensor([0.0], place=paddle.CPUPlace(), stop_gradient=False))


def refuse_gradients(outputs: list[Any], sources: list[Any]) -> Any:
    """`sources` are the inputs that want a gradient."""
    links = [_link_to(source) for source in sources if not source.persistable]
    return _HangOnLinks.apply(outputs.copy, *(links or [_link_for_parameters()]))
