"""Output shapes in PyTorch's symbols, from the core's inference, which knows only numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

Axis = tuple[int, int]  # a position among the arguments or the outputs, and an axis

_UNKNOWN = -1
_TRIAL_SIZE = 1009


class Inference:
    """For one call. Raises what the op would for these shapes, dtypes and options."""

    def __init__(self, infer: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.infer, self.arguments = infer, arguments
        self.shapes = {i: [*a.shape] for i, a in enumerate(arguments) if torch.is_tensor(a)}

    def outputs(self) -> list[tuple[list[Any], Any]]:
        """The shape and dtype of each."""
        return [
            ([self._size((i, axis)) for axis in range(len(shape))], getattr(torch, dtype))
            for i, (shape, dtype) in enumerate(self._outputs_given({}))
        ]

    def _outputs_given(self, trial: dict[Axis, int]) -> Any:
        """Each symbol stands as its number in `trial`, or as unknown."""
        described = list(self.arguments)
        for position, shape in self.shapes.items():
            sizes = [
                size if isinstance(size, int) else trial.get((position, axis), _UNKNOWN)
                for axis, size in enumerate(shape)
            ]
            described[position] = sizes, str(described[position].dtype).removeprefix("torch.")
        return self.infer(tuple(described))

    def _size_given(self, output: Axis, trial: dict[Axis, int]) -> int:
        try:
            return int(self._outputs_given(trial)[output[0]][0][output[1]])
        except ValueError:  # the trial contradicts another argument
            return _UNKNOWN

    def _size(self, output: Axis) -> Any:
        unfixed = [shape for shape in self.shapes.values() if not isinstance(shape[-1], int)]
        while (size := self._size_from_leading_axes(output)) is None and unfixed:
            # It may depend on a last axis: a width of the model, which a graph may as well fix.
            shape = unfixed.pop(0)
            shape[-1] = int(shape[-1])
        return torch.library.get_ctx().new_dynamic_size() if size is None else size

    def _size_from_leading_axes(self, output: Axis) -> Any:
        """Finds the argument whose symbols decide the size, if it is a product of them."""
        if (size := self._size_given(output, {})) != _UNKNOWN:
            return size
        for position, shape in self.shapes.items():
            symbols = {(position, i): s for i, s in enumerate(shape[:-1]) if not isinstance(s, int)}
            ones = dict.fromkeys(symbols, 1)
            if symbols and (factor := self._size_given(output, ones)) != _UNKNOWN:
                grown = {a: self._size_given(output, ones | {a: _TRIAL_SIZE}) for a in symbols}
                if set(grown.values()) - {factor} == {factor * _TRIAL_SIZE}:
                    return factor * math.prod(symbols[a] for a in symbols if grown[a] != factor)
        return None
