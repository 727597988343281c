"""One call of a FastDeploy method: what the proof and the wrapper need to know of it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import paddle

from ..._bindings import Tensor
from ...experts import ExpertWeights
from .verdicts import Refused

FP8 = "block_wise_fp8"
_QUANT_METHODS = ("w16a16", "weight_only_int8", "weight_only_int4", FP8)
_WEIGHTS = ("up_gate_proj_weight", "down_proj_weight")
_SCALES = ("up_gate_proj_weight_scale", "down_proj_weight_scale")


Replacement = Callable[[dict[str, Any]], Tensor]  # of a call's arguments


class Trial(NamedTuple):
    """Both results for one probe, as rows."""

    ours: Tensor
    theirs: Tensor
    plan: Any  # what the replacement must know to act like FastDeploy's method
    terms: Iterable[Tensor] = ()  # which add up to ours, and are computed only if asked for


class Call(abc.ABC):
    """Building one must be cheap, and must not fail, whatever the arguments are."""

    # The method's first arguments after the layer, which go by position, and the further ones that
    # we understand, which go by name.
    LEADING: ClassVar[tuple[str, ...]]
    OPTIONAL: ClassVar[tuple[str, ...]]

    def __init__(
        self, original: Callable[..., Tensor], method: Any, layer: Any, arguments: dict[str, Any]
    ) -> None:
        self.original, self.method, self.layer, self.arguments = original, method, layer, arguments
        self.rows: Tensor = arguments.get(self.LEADING[0])
        self.shape: tuple[int, ...] = ()
        self.dtype: Any = None
        if isinstance(self.rows, paddle.Tensor):
            self.shape, self.dtype = tuple(self.rows.shape), self.rows.dtype

    @property
    def kind(self) -> tuple[Any, ...]:
        """Calls of one kind differ only in their size and in their tensors' values."""
        given = [name for name, value in self.arguments.items() if value is not None]
        return (self.original, type(self.method), self.dtype, self.shape[1:], *given)

    @property
    def size(self) -> int:
        """The number of tokens or rows, on which FastDeploy's code may branch."""
        return self.shape[0] if self.shape else 1

    @property
    def quant_method(self) -> str:
        return getattr(self.method, "moe_quant_type", "w16a16")

    @property
    def subject(self) -> str:
        """What the log calls it."""
        dtype = str(self.dtype).removeprefix("paddle.")
        name = f"{type(self.method).__name__}.{self.original.__name__}"
        return f"{name} [{', '.join([self.quant_method, dtype, *self.traits()])}]"

    def traits(self) -> list[str]:
        return []

    def check(self) -> None:
        """Refuses what can be refused without running anything."""
        if self.quant_method not in _QUANT_METHODS:
            raise Refused(f"there are no kernels for {self.quant_method}")
        for name, value in self.arguments.items():
            if value is not None and name not in self.LEADING + self.OPTIONAL:
                raise Refused(f"it is given the argument {name}")
        if self.dtype is None:
            raise Refused("its input is not a tensor")

    def experts(self) -> ExpertWeights:
        """The layer's own tensors, so that what FastDeploy writes to them later counts."""
        layer, method = self.layer, self.method
        up_gate, down = getattr(method, "added_weight_attrs", _WEIGHTS)
        up_gate_scale = down_scale = up_gate_bias = down_bias = None
        if (quant_method := self.quant_method) != "w16a16":
            names = getattr(method, "added_scale_attrs", _SCALES)
            up_gate_scale, down_scale = getattr(layer, names[0]), getattr(layer, names[1])
        if getattr(layer, "with_bias", False):
            up_gate_bias, down_bias = layer.up_gate_proj_bias, layer.down_proj_bias
        return ExpertWeights(
            getattr(layer, up_gate),
            getattr(layer, down),
            up_gate_proj_bias=up_gate_bias,
            down_proj_bias=down_bias,
            up_gate_proj_scale=up_gate_scale,
            down_proj_scale=down_scale,
            quant_method=quant_method,
            activation=getattr(layer, "activation", "swiglu"),
        )

    def run_theirs(self, function: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
        keywords = {name: value for name, value in arguments.items() if value is not None}
        leading = [keywords.pop(name, None) for name in self.LEADING]
        return function(self.method, self.layer, *leading, **keywords)

    @abc.abstractmethod
    def covering_size(self) -> int:
        """A size at which a probe reaches about every expert."""

    @abc.abstractmethod
    def probe(self, size: int, turn: int) -> Trial:
        """Runs both on a made-up input of this kind. Each turn has other values."""

    @abc.abstractmethod
    def replacement(self, plan: Any) -> Replacement:
        """Does all that FastDeploy's method would, for any call of this kind.

        It holds none of this call's tensors.
        """
