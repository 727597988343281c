"""The records that describe a model family: where its tensors are, and what its config means."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._arrays import Array
from ..config import LayerConfig
from .model_config import ModelConfig


class InOut(str):
    """The name of a matrix that lies as [in,out].

    One with a plain name lies as its writer holds a linear layer: [out,in], or [in,out] for Paddle.
    """


class OutIn(str):
    """The name of a matrix that lies as [out,in], whoever wrote it."""


@dataclass(frozen=True)
class Mlp:
    """One way to name an MLP's matrices. Routed names with no {expert} hold all experts, stacked.

    `up_gate` names the gate's matrix and the up matrix, or one that has both, or the only one of
    an ungated MLP. One matrix has the gate's half first, unless the two are `interleaved`.
    """

    up_gate: tuple[str, ...]
    down: str
    interleaved: bool = False

    def __post_init__(self) -> None:
        counts = (1,) if self.interleaved else (1, 2)
        if not isinstance(self.up_gate, tuple) or len(self.up_gate) not in counts:
            raise ValueError(
                f"up_gate must be a tuple of {' or '.join(map(str, counts))} names, "
                f"but is {self.up_gate!r}"
            )

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.up_gate, self.down)


def linear_mlps(module: str) -> tuple[Mlp, ...]:
    """The usual names of a module of linear layers."""
    gate, up, down, w1, w2, w3, paddle_fused, fused = (
        f"{module}.{name}.weight"
        for name in (
            "gate_proj",
            "up_proj",
            "down_proj",
            "w1",
            "w2",
            "w3",
            "up_gate_proj",
            "gate_up_proj",
        )
    )
    return (
        Mlp((gate, up), down),
        Mlp((w1, w3), w2),
        Mlp((fused,), down),
        Mlp((InOut(paddle_fused),), down),  # PaddleFormers transposes only `down` for transformers
    )


def stacked_mlps(up_gate: str, down: str, interleaved: bool = False) -> tuple[Mlp, ...]:
    """In both orders. The shapes tell them apart: [2I,H] and [H,I] are never both square."""
    return tuple(Mlp((order(up_gate),), order(down), interleaved) for order in (OutIn, InOut))


EXPERTS = (
    *linear_mlps("experts.{expert}"),
    *stacked_mlps("experts.gate_up_proj", "experts.down_proj"),
)
ROOTS = (
    "model.layers.",
    "model.language_model.layers.",
    "language_model.model.layers.",
    "language_model.model.blocks.",  # as transformers saves kimi_k25
    # Without a head:
    "layers.",
    "language_model.layers.",
    "language_model.blocks.",
)


@dataclass(frozen=True)
class Family:
    """All that is particular to one kind of model. Each tuple of names lists alternatives.

    A tensor's full name is one of `roots`, the layer's number, and then either one of `block` and
    the name given here, or a name given here that starts with one of `beside`. Every such tensor
    must be used, or start with one of `left_out`.
    """

    # The fields of LayerConfig: each a constant, or a function of the ModelConfig such as a Key.
    # With None for shared_intermediate_size or use_correction_bias, the tensors decide.
    options: Mapping[str, Any]
    # Entries of config.json that, if present, must have one of these values.
    assumes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)

    roots: tuple[str, ...] = ROOTS
    paddle_roots: tuple[str, ...] = ()  # those of `roots` that only Paddle writes
    block: tuple[str, ...] = ("mlp.",)
    beside: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    refused: Mapping[str, str] = field(default_factory=dict)  # by tensor, why it rules a block out

    router: tuple[str, ...] = ("gate.weight",)
    experts: tuple[Mlp, ...] = EXPERTS
    shared: tuple[Mlp, ...] = linear_mlps("shared_experts")
    # The layer's other parameters. One that the options call for and that has no name here is 0.
    vectors: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {"gate_correction_bias": ("gate.e_score_correction_bias",)}
    )
    # A block may hold E more experts and a row of correction bias for each modality after text.
    modalities: int = 1
    # Raises ValueError if the layer would differ from the model's block with these parameters.
    check: Callable[[LayerConfig, Mapping[str, Array]], None] | None = None

    def __post_init__(self) -> None:
        known = [option.name for option in dataclasses.fields(LayerConfig)]
        if unknown := self.options.keys() - known:
            raise ValueError(f"options must be among {known}, but has {sorted(unknown)}")
        for name in ("roots", "paddle_roots", "block", "beside", "left_out", "router"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"{name} must be a tuple of names, but is {getattr(self, name)!r}")

    def but(self, **options: Any) -> Family:
        """This family with other values for some options."""
        return dataclasses.replace(self, options={**self.options, **options})

    def read_options(self, config: ModelConfig) -> dict[str, Any]:
        for name, allowed in self.assumes.items():
            config.require(name, allowed)
        return {name: v(config) if callable(v) else v for name, v in self.options.items()}
