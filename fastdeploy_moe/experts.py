"""`ExpertWeights`: all that the ops need to know of a stack of experts."""

from __future__ import annotations

from dataclasses import KW_ONLY, FrozenInstanceError, dataclass
from typing import Any

from .activations import Activation

Tensor = Any


@dataclass(eq=False)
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
    up_gate_proj_zero_point: Tensor | None = None
    down_proj_zero_point: Tensor | None = None
    up_gate_proj_global_scale: Tensor | None = None
    down_proj_global_scale: Tensor | None = None
    quant_method: str = "none"
    activation: Activation | str = "swiglu"
    layout: str | None = None

    # Paddle's SOT copies a dataclass by setting each field, which frozen=True would refuse.
    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ or name not in self.__dataclass_fields__:
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        self.__dict__[name] = value

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"cannot delete field {name!r}")

    def __post_init__(self) -> None:
        if self.layout not in (None, "kn", "nk"):
            raise ValueError(f"layout must be 'kn' or 'nk', but is {self.layout!r}")


def op_tensors(e: ExpertWeights) -> tuple[Tensor | None, ...]:
    """The tensors of the core's ExpertArguments."""
    return (
        e.up_gate_proj_weight,
        e.down_proj_weight,
        e.up_gate_proj_bias,
        e.down_proj_bias,
        e.up_gate_proj_scale,
        e.down_proj_scale,
        e.up_gate_proj_zero_point,
        e.down_proj_zero_point,
        e.up_gate_proj_global_scale,
        e.down_proj_global_scale,
    )


def op_settings(
    quant_method: str, activation: Activation | str, layout: str | None = None
) -> tuple[str, str, str]:
    """The strings of the core's ExpertArguments."""
    options = "" if layout is None else f"weight_layout={layout} "
    if isinstance(activation, Activation):
        return quant_method, activation.name, options + activation.options
    return quant_method, activation, options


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
    others = (down, up_gate_bias, down_bias, up_gate_scale, down_scale)
    if not isinstance(up_gate, ExpertWeights):
        return (up_gate, *others, None, None, None, None, *op_settings(quant_method, activation))
    for other in others:
        if other is not None or quant_method != "none" or activation != "swiglu":
            raise TypeError("an ExpertWeights stands for all the weight arguments: give no others")
    e = up_gate
    return op_tensors(e) + op_settings(e.quant_method, e.activation, e.layout)
