"""Output shapes in PyTorch's symbols, from the core's inference, which knows only numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

Axis = tuple[int, int]  # an argument's position, and one of its axes

_UNKNOWN = -1
_TRIAL_SIZE = 1009


def infer_outputs(infer: Callable[..., Any], arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The shape and dtype of each output. Raises what the op would for these shapes and dtypes."""
    # A last axis is a width of the model, so the graph may depend on its value.
    shapes = {
        position: [*value.shape[:-1], *map(int, value.shape[-1:])]
        for position, value in enumerate(arguments)
        if isinstance(value, torch.Tensor)
    }

    def outputs_given(trial: dict[Axis, int]) -> Any:
        described = list(arguments)
        for position, shape in shapes.items():
            sizes = [
                size if isinstance(size, int) else trial.get((position, axis), _UNKNOWN)
                for axis, size in enumerate(shape)
            ]
            described[position] = sizes, str(arguments[position].dtype).removeprefix("torch.")
        return infer(tuple(described))

    def symbolic_size(output: int, output_axis: int) -> Any:
        """Finds the argument whose symbols decide the size, and tries whether it is a product."""

        def size_given(trial: dict[Axis, int]) -> int:
            return int(outputs_given(trial)[output][0][output_axis])

        for position, shape in shapes.items():
            symbols = {(position, i): s for i, s in enumerate(shape) if not isinstance(s, int)}
            ones = dict.fromkeys(symbols, 1)
            if not symbols or (factor := size_given(ones)) == _UNKNOWN:
                continue
            grown = {axis: size_given(ones | {axis: _TRIAL_SIZE}) for axis in symbols}
            if set(grown.values()) - {factor} == {factor * _TRIAL_SIZE}:
                return factor * math.prod(symbols[a] for a in symbols if grown[a] != factor)
            break
        return torch.library.get_ctx().new_dynamic_size()

    return [
        (
            [
                symbolic_size(output, i) if size == _UNKNOWN else size
                for i, size in enumerate(shape)
            ],
            getattr(torch, dtype),
        )
        for output, (shape, dtype) in enumerate(outputs_given({}))
    ]
