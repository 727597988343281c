"""The activations' formulas."""

from collections.abc import Callable

import numpy as np

from ..activations import HALVES, INTERLEAVED, UNGATED, Activation
from .arrays import Array
from .routing import sigmoid


def swiglu(gate: Array, up: Array) -> Array:
    return gate * sigmoid(gate) * up


def swigluoai(gate: Array, up: Array, alpha: float, limit: float) -> Array:
    gate = np.minimum(gate, limit)
    return gate * sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + 1)


def swiglu_limit(gate: Array, up: Array, limit: float) -> Array:
    return swiglu(np.minimum(gate, limit), np.clip(up, -limit, limit))


_FORMULAS: dict[str, Callable[..., Array]] = {
    "swiglu": swiglu,
    "swigluoai": swigluoai,
    "swiglu_limit": swiglu_limit,
}
_OPERANDS: dict[str, Callable[[Array], list[Array]]] = {
    HALVES: lambda hidden: np.split(hidden, 2, axis=-1),
    INTERLEAVED: lambda hidden: [hidden[..., 0::2], hidden[..., 1::2]],
    UNGATED: lambda hidden: [hidden],
}


def activate(hidden: Array, activation: Activation | str) -> Array:
    """From the first matrix's outputs to the second's inputs."""
    activation = Activation.of(activation)
    operands = _OPERANDS[activation.layout](hidden)
    return _FORMULAS[activation.name](*operands, **dict(activation.parameters))
