"""`ExpertWeights`: all that the ops need to know of a stack of experts."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from .activations import UNGATED, Activation

Tensor = Any


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """The tensors, format, layout and activation of E experts. The ops check them when called.

    `layout` is for unquantised weights: "kn" is [E,K,N], and "nk" is [E,N,K], as in PyTorch.
    """

    up_gate_proj_weight: Tensor
    down_proj_weight: Tensor
    _: KW_ONLY
    up_gate_proj_bias: Tensor | None = None
    down_proj_bias: Tensor | None = None
    up_gate_proj_scale: Tensor | None = None
    down_proj_scale: Tensor | None = None
    quant_method: str = "none"
    activation: Activation | str = "swiglu"
    layout: str | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, "kn", "nk"):
            raise ValueError(f"layout must be 'kn' or 'nk', but is {self.layout!r}")


def op_arguments(
    up_gate: Tensor | ExpertWeights,
    down: Tensor | None,
    up_gate_bias: Tensor | None,
    down_bias: Tensor | None,
    up_gate_scale: Tensor | None,
    down_scale: Tensor | None,
    quant_method: str,
    activation: Activation | str,
) -> tuple[Any, ...]:
    """The core's ExpertArguments, from a record or from the same things given one by one."""
    layout = None
    if isinstance(up_gate, ExpertWeights):
        others = (down, up_gate_bias, down_bias, up_gate_scale, down_scale)
        if any(t is not None for t in others) or (quant_method, activation) != ("none", "swiglu"):
            raise TypeError("an ExpertWeights stands for all the weight arguments: give no others")
        e = up_gate
        up_gate, up_gate_bias, up_gate_scale = (
            e.up_gate_proj_weight,
            e.up_gate_proj_bias,
            e.up_gate_proj_scale,
        )
        down, down_bias, down_scale = e.down_proj_weight, e.down_proj_bias, e.down_proj_scale
        quant_method, activation, layout = e.quant_method, e.activation, e.layout

    options = [] if layout is None else [f"weight_layout={layout}"]
    if isinstance(activation, Activation):
        if activation.layout != UNGATED:
            options.append(f"gate_layout={activation.layout}")
        options += [f"{key}={value}" for key, value in activation.parameters]
        activation = activation.name
    tensors = (up_gate, down, up_gate_bias, down_bias, up_gate_scale, down_scale)
    return (*tensors, None, None, None, None, quant_method, activation, " ".join(options))
