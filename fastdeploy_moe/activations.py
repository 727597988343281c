"""The activations, one record each. Their formulas are in custom_ops/core/activations.h."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, field

HALVES, INTERLEAVED, UNGATED = "halves", "interleaved", "ungated"


@dataclass(frozen=True)
class Formula:
    """An activation's defaults. A gated formula takes either gated layout."""

    layout: str
    parameters: dict[str, float] = field(default_factory=dict)


FORMULAS = {
    "swiglu": Formula(HALVES),
    "swigluoai": Formula(INTERLEAVED, {"alpha": 1.702, "limit": 7.0}),
    "swiglu_limit": Formula(HALVES, {"limit": 10.0}),
    "swiglu_output_limit": Formula(HALVES, {"limit": 10.0}),
    "swiglu_soft_cap": Formula(HALVES, {"gate_cap": 4.0, "up_cap": 25.0}),
    "geglu": Formula(HALVES),
    "geglu_tanh": Formula(HALVES),
    "relu2": Formula(UNGATED),
}

_FLOAT32_RANGE = (2.0**-126, 2.0**127)


class _Opaque:
    """Paddle's SOT takes a dataclass apart and sets each field again, unless it has such a base."""


@dataclass(frozen=True, init=False, repr=False)
class Activation(_Opaque):
    """A formula, its parameters, and where the first matrix has the gate and up columns.

    `layout` is "halves" (gate first), "interleaved" (gate in the even columns) or "ungated".
    """

    name: str
    layout: str
    parameters: tuple[tuple[str, float], ...]
    options: str  # the same, as the ops take them

    # Not __init__, whose assignments SOT loses.
    def __new__(cls, name: str, *, layout: str | None = None, **parameters: float) -> Activation:
        if not isinstance(name, str) or name not in FORMULAS:
            raise ValueError(f"activation must be one of {tuple(FORMULAS)}, but is {name!r}")
        formula = FORMULAS[name]
        layouts = (UNGATED,) if formula.layout == UNGATED else (HALVES, INTERLEAVED)
        if layout is not None and layout not in layouts:
            raise ValueError(f"layout must be one of {layouts} for {name}, but is {layout!r}")
        for key, value in parameters.items():
            if key not in formula.parameters:
                raise TypeError(f"{name} has the parameters {[*formula.parameters]}, not {key!r}")
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{key} must be a number, but is {value!r}")
            if not _FLOAT32_RANGE[0] <= float(value) <= _FLOAT32_RANGE[1]:
                raise ValueError(f"{key} must be a positive float32 number, but is {value}")
        values = tuple((key, float(v)) for key, v in (formula.parameters | parameters).items())
        layout = layout or formula.layout
        options = values if layout == UNGATED else (("gate_layout", layout), *values)
        text = " ".join(f"{key}={value}" for key, value in options)
        self = super().__new__(cls)
        vars(self).update(name=name, layout=layout, parameters=values, options=text)
        return self

    def __getnewargs__(self) -> tuple[str]:
        return (self.name,)  # Unpickling then restores the fields.

    @classmethod
    def of(cls, activation: Activation | str) -> Activation:
        """A name stands for that activation with its defaults."""
        return activation if isinstance(activation, Activation) else cls(activation)

    @property
    def columns_per_feature(self) -> int:
        """The first matrix has this many times I columns."""
        return 1 if self.layout == UNGATED else 2

    @property
    def keywords(self) -> dict[str, str | float]:
        """`Activation(**a.keywords) == a`, and JSON can hold them."""
        return {"name": self.name, "layout": self.layout, **dict(self.parameters)}

    def __repr__(self) -> str:
        parameters = "".join(f", {key}={value}" for key, value in self.parameters)
        return f"Activation({self.name!r}, layout={self.layout!r}{parameters})"
