"""Finds out which activation a model uses by trying it. Names and config keys can mislead."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..activations import FORMULAS, HALVES, INTERLEAVED, UNGATED, Activation
from ..reference.activations import activate
from ..reference.arrays import Array

Response = Callable[[float, float], float]  # from a gate and an up value to the output

_SMALL, _HUGE = 2.0**-12, 2.0**40  # far below and far above any limit
_SAMPLES = 4096


def _up_limit(response: Response) -> float:
    return response(-1, _HUGE) / response(-1, _SMALL) * _SMALL


def _swigluoai(response: Response) -> dict[str, float]:
    at_zero = response(-1, 0)  # -sigmoid(-alpha)
    return {"alpha": np.log(-1 / at_zero - 1), "limit": response(-1, _HUGE) / at_zero - 1}


# What each formula's parameters would have to be. The comparison afterwards decides.
_READINGS: dict[str, Callable[[Response], dict[str, float]]] = {
    "swigluoai": _swigluoai,
    "swiglu_limit": lambda response: {"limit": _up_limit(response)},
    "swiglu_output_limit": lambda response: {"limit": _up_limit(response)},
    "swiglu_soft_cap": lambda response: {
        "gate_cap": response(_HUGE, _SMALL) / _SMALL,
        "up_cap": _up_limit(response),
    },
}


def _columns(gate: Array, up: Array, layout: str) -> Array:
    if layout == UNGATED:
        return gate
    return np.stack([gate, up], axis=1 if layout == HALVES else 2).reshape(len(gate), -1)


def _samples(width: int) -> Array:
    """Gate and up values of either sign: most of an everyday size, and some past any limit."""
    random = np.random.default_rng(0)
    shape = (2, max(8, _SAMPLES // width), width)
    exponents = np.where(
        random.random(shape) < 0.9, random.uniform(-4, 6, shape), random.uniform(-12, 30, shape)
    )
    return (random.choice([-1, 1], shape) * 2**exponents).astype(np.float32).astype(np.float64)


def find_activation(apply: Callable[[Array], Array], columns: int, width: int) -> Activation:
    """`apply` is the model's own step from [n, columns] to [n, width], in float32 or better.

    Raises ValueError unless it is one of the ops' activations.
    """
    gate, up = _samples(width)
    # A float32 GELU or SiLU of a negative gate is off by about this much, however small it is.
    slack = 1e-6 * np.minimum(abs(gate), 8) * (abs(up) + 1)

    def matches(name: str, layout: str) -> Activation | None:
        def response(g: float, u: float) -> float:
            row = _columns(g * np.ones((1, width)), u * np.ones((1, width)), layout)
            return np.float64(apply(row)[0, 0])

        readings = _READINGS[name](response) if name in _READINGS else {}
        parameters = {key: float(f"{value:.6g}") for key, value in readings.items()}
        if not all(_SMALL < value < 2 * _HUGE for value in parameters.values()):
            return None
        candidate = Activation(name, layout=layout, **parameters)
        expected = activate(_columns(gate, up, layout), candidate)
        error = abs(outputs[layout] - expected)
        return candidate if (error <= 2e-5 * abs(expected) + slack).all() else None

    layouts = {width: [UNGATED], 2 * width: [HALVES, INTERLEAVED]}.get(columns, [])
    outputs = {layout: apply(_columns(gate, up, layout)) for layout in layouts}
    with np.errstate(all="ignore"):
        for layout in layouts:
            for name, formula in FORMULAS.items():
                fits = (formula.layout == UNGATED) == (layout == UNGATED)
                if (
                    fits
                    and outputs[layout].shape == gate.shape
                    and (found := matches(name, layout))
                ):
                    return found
    raise ValueError(f"its activation behaves like none of {', '.join(FORMULAS)}")
