"""The sizes and options of one layer, and the parameters that follow from them. Needs no Paddle.

State dicts and saved layers store the names of the options and parameters: they cannot change.
"""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from .activations import Activation
from .experts import ExpertWeights
from .formats import GLOBAL_SCALE, SCALE, SUFFIXES, UNQUANTIZED, TensorSpec, WeightFormat

DTYPES = ("bfloat16", "float16", "float32")
_MOST_EXPERTS = 4096

SHARED = "shared_"
ROUTED_MATRICES = ("up_gate_proj_weight", "down_proj_weight")
MATRICES = (*ROUTED_MATRICES, *(SHARED + name for name in ROUTED_MATRICES))
# These are float32, and are neither quantised nor cut into shards.
ROUTER_PARAMETERS = ("gate_weight", "gate_bias", "gate_correction_bias", "shared_gate_weight")
EXPERT_BIASES = ("up_gate_proj_bias", "down_proj_bias")
SCALES = frozenset(name + suffix for name in MATRICES for suffix in (SCALE, GLOBAL_SCALE))
PARAMETERS = (
    *ROUTER_PARAMETERS,
    *(name + suffix for suffix in SUFFIXES for name in MATRICES),
    *EXPERT_BIASES,
)


def dtype_name(dtype: object) -> str:
    """One of DTYPES, given as a string or as Paddle's or NumPy's object."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, but is {dtype!r}")
    return name


class LayerFormats(NamedTuple):
    """How the routed experts and the shared expert are stored."""

    routed: WeightFormat = UNQUANTIZED
    shared: WeightFormat = UNQUANTIZED

    def of(self, parameter: str) -> WeightFormat:
        return self.shared if parameter.startswith(SHARED) else self.routed


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """The arguments of `FusedMoE`, but for its dtype and format. The ops check the routing ones."""

    hidden_size: int
    moe_intermediate_size: int
    num_experts: int
    top_k: int
    scoring: str = "softmax"
    use_correction_bias: bool = False
    n_group: int = 1
    topk_group: int = 1
    renormalize: bool = True
    routed_scaling_factor: float = 1.0
    shared_intermediate_size: int = 0
    activation: Activation | str = "swiglu"
    with_bias: bool = False
    group_score: str = "top2"
    shared_activation: Activation | str | None = None  # None for `activation`
    shared_expert_gate: bool = False
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        self._require_size("hidden_size", 1)
        self._require_size("moe_intermediate_size", 1)
        self._require_size("num_experts", 1)
        self._require_size("shared_intermediate_size", 0)
        if self.num_experts > _MOST_EXPERTS:
            raise ValueError(
                f"num_experts must be at most {_MOST_EXPERTS}, but is {self.num_experts}"
            )
        if self.shared_expert_gate and not self.shared_intermediate_size:
            raise ValueError("shared_expert_gate needs a shared_intermediate_size, but that is 0")
        self._shorten_activation("activation")
        if self.shared_activation is not None:
            self._shorten_activation("shared_activation")

    def _require_size(self, name: str, least: int) -> None:
        size = getattr(self, name)
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"{name} must be an int, but is {size!r}")
        if int(size) < least:
            raise ValueError(f"{name} must be at least {least}, but is {size}")

    def _shorten_activation(self, option: str) -> None:
        """One with its defaults becomes its name, so that equal layers have equal configs."""
        activation = Activation.of(getattr(self, option))
        if activation == Activation(activation.name):
            object.__setattr__(self, option, activation.name)

    def activation_of(self, parameter: str) -> Activation:
        """That of the experts which the parameter belongs to."""
        own = self.shared_activation if parameter.startswith(SHARED) else None
        return Activation.of(own or self.activation)

    def width_of(self, parameter: str) -> int:
        shared = parameter.startswith(SHARED)
        return self.shared_intermediate_size if shared else self.moe_intermediate_size

    def parameter_shapes(self, experts: int | None = None) -> dict[str, tuple[int, ...]]:
        """Unquantised. A shard holds fewer `experts` than its router chooses from."""
        hidden, experts = self.hidden_size, experts or self.num_experts
        shapes: dict[str, tuple[int, ...]] = {"gate_weight": (hidden, self.num_experts)}

        def add_matrices(prefix: str, count: int) -> None:
            width = self.width_of(prefix)
            columns = width * self.activation_of(prefix).columns_per_feature
            shapes[f"{prefix}up_gate_proj_weight"] = (count, hidden, columns)
            shapes[f"{prefix}down_proj_weight"] = (count, width, hidden)

        add_matrices("", experts)
        if self.use_correction_bias:
            shapes["gate_correction_bias"] = (self.num_experts,)
        if self.with_bias:
            shapes["gate_bias"] = (self.num_experts,)
            shapes["up_gate_proj_bias"] = (experts, shapes["up_gate_proj_weight"][2])
            shapes["down_proj_bias"] = (experts, hidden)
        if self.shared_intermediate_size:
            add_matrices(SHARED, 1)
        if self.shared_expert_gate:
            shapes["shared_gate_weight"] = (hidden, 1)
        return shapes

    def parameter_specs(
        self, formats: LayerFormats, experts: int | None = None
    ) -> dict[str, TensorSpec]:
        specs: dict[str, TensorSpec] = {}
        for name, shape in self.parameter_shapes(experts).items():
            if name in MATRICES:
                specs |= formats.of(name).specs(name, *shape)
            else:
                specs[name] = TensorSpec(shape, "float32" if name in ROUTER_PARAMETERS else None)
        return specs

    def check_sizes(self, formats: LayerFormats) -> None:
        formats.routed.check_size("hidden_size", self.hidden_size)
        formats.routed.check_size("moe_intermediate_size", self.moe_intermediate_size)
        if self.shared_intermediate_size:
            formats.shared.check_size("hidden_size", self.hidden_size)
            formats.shared.check_size("shared_intermediate_size", self.shared_intermediate_size)


OPTIONS = tuple(field.name for field in dataclasses.fields(LayerConfig))


def _fields(prefix: str) -> tuple[tuple[str, str], ...]:
    """Each tensor of `ExpertWeights`, with the parameter that holds it."""
    pairs = [(name, name) for name in (*ROUTED_MATRICES, *EXPERT_BIASES)]
    pairs += [
        (name.removesuffix("_weight") + suffix, name + suffix)
        for name in ROUTED_MATRICES
        for suffix in filter(None, SUFFIXES)
    ]
    return tuple((field, prefix + name) for field, name in pairs if prefix + name in PARAMETERS)


EXPERT_FIELDS = {prefix: _fields(prefix) for prefix in ("", SHARED)}


def expert_weights(
    prefix: str, parameters: Mapping[str, Any], quant_method: str, activation: Activation | str
) -> ExpertWeights:
    """The routed experts among a layer's parameters, or with the prefix SHARED the shared one."""
    tensors: dict[str, Any] = {field: parameters.get(name) for field, name in EXPERT_FIELDS[prefix]}
    return ExpertWeights(**tensors, quant_method=quant_method, activation=activation)
