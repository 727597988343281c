"""The sizes and options of one layer, and the parameters that follow from them."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

DTYPES = ("bfloat16", "float16", "float32")
ACTIVATIONS = ("swiglu", "swigluoai")

FP8 = "block_wise_fp8"
FP8_BLOCK = 128
INTEGER_TILE = 64  # the inputs that the integer formats keep together


def dtype_name(dtype: object) -> str:
    """One of DTYPES, given as a string or as Paddle's or NumPy's object."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, but is {dtype!r}")
    return name


@dataclass(frozen=True)
class LayerConfig:
    """The arguments of `FusedMoE`, but for its dtype. `moe_route` checks those that it takes."""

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
    activation: str = "swiglu"
    with_bias: bool = False

    def __post_init__(self) -> None:
        self._require_size("hidden_size", 1)
        self._require_size("moe_intermediate_size", 1)
        self._require_size("num_experts", 1)
        self._require_size("shared_intermediate_size", 0)
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {ACTIVATIONS}, but is {self.activation!r}")

    def _require_size(self, name: str, least: int) -> None:
        size = getattr(self, name)
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"{name} must be an int, but is {size!r}")
        if int(size) < least:
            raise ValueError(f"{name} must be at least {least}, but is {size}")

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """The unquantised layer's parameters. State dicts store these names: they cannot change."""
        hidden, width, experts = self.hidden_size, self.moe_intermediate_size, self.num_experts
        shapes: dict[str, tuple[int, ...]] = {
            "gate_weight": (hidden, experts),
            "up_gate_proj_weight": (experts, hidden, 2 * width),
            "down_proj_weight": (experts, width, hidden),
        }
        if self.use_correction_bias:
            shapes["gate_correction_bias"] = (experts,)
        if self.with_bias:
            shapes["gate_bias"] = (experts,)
            shapes["up_gate_proj_bias"] = (experts, 2 * width)
            shapes["down_proj_bias"] = (experts, hidden)
        if shared := self.shared_intermediate_size:
            shapes["shared_up_gate_proj_weight"] = (1, hidden, 2 * shared)
            shapes["shared_down_proj_weight"] = (1, shared, hidden)
        return shapes


ROUTER_PARAMETERS = ("gate_weight", "gate_bias", "gate_correction_bias")
MATRICES = (
    "up_gate_proj_weight",
    "down_proj_weight",
    "shared_up_gate_proj_weight",
    "shared_down_proj_weight",
)
SCALES = tuple(f"{name}_scale" for name in MATRICES)
PARAMETERS = (*ROUTER_PARAMETERS, *MATRICES, *SCALES, "up_gate_proj_bias", "down_proj_bias")
