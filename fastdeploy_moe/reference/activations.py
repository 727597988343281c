"""The activations' formulas."""

import math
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


def swiglu_output_limit(gate: Array, up: Array, limit: float) -> Array:
    return np.minimum(gate * sigmoid(gate), limit) * np.clip(up, -limit, limit)


def swiglu_soft_cap(gate: Array, up: Array, gate_cap: float, up_cap: float) -> Array:
    return gate_cap * np.tanh(gate / gate_cap) * sigmoid(gate) * up_cap * np.tanh(up / up_cap)


def geglu(gate: Array, up: Array) -> Array:
    return gate * np.vectorize(math.erfc, otypes=[float])(-gate / math.sqrt(2)) / 2 * up


def geglu_tanh(gate: Array, up: Array) -> Array:
    return gate * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up


def relu2(x: Array) -> Array:
    return np.maximum(x, 0) ** 2


_FORMULAS: dict[str, Callable[..., Array]] = {
    "swiglu": swiglu,
    "swigluoai": swigluoai,
    "swiglu_limit": swiglu_limit,
    "swiglu_output_limit": swiglu_output_limit,
    "swiglu_soft_cap": swiglu_soft_cap,
    "geglu": geglu,
    "geglu_tanh": geglu_tanh,
    "relu2": relu2,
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
