"""What each model family calls its tensors and its options. A new family is one entry here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Layout:
    """Tensor names inside a block. A routed matrix with no {expert} holds all experts, stacked."""

    router: str
    up_gate: tuple[str, ...]  # the gate's matrix and the up matrix, or one that holds both
    down: str
    block: str = "model.layers.{layer}.mlp."
    shared_up_gate: tuple[str, ...] = ()
    shared_down: str = ""
    vectors: Mapping[str, str] = field(default_factory=dict)  # by the layer's parameter name
    router_is_in_out: bool = False  # matrices are [out,in] unless these say otherwise
    experts_are_in_out: bool = False


@dataclass(frozen=True)
class Key:
    """An entry of config.json, under any of its names. Defaults are those of transformers."""

    names: tuple[str, ...]
    kind: type = int
    default: Any = None


@dataclass(frozen=True)
class Family:
    layouts: tuple[Layout, ...]
    options: Mapping[str, Any]  # the fields of LayerConfig: each a Key or a constant
    shared_experts: Key | int = 0
    # Entries of config.json that, if present, must have one of these values for the layer to fit.
    assumes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)


_SEPARATE = Layout(
    router="gate.weight",
    up_gate=("experts.{expert}.gate_proj.weight", "experts.{expert}.up_proj.weight"),
    down="experts.{expert}.down_proj.weight",
    shared_up_gate=("shared_experts.gate_proj.weight", "shared_experts.up_proj.weight"),
    shared_down="shared_experts.down_proj.weight",
)
_GRANITE = Layout(
    block="model.layers.{layer}.block_sparse_moe.",
    router="router.layer.weight",
    up_gate=("input_linear.weight",),
    down="output_linear.weight",
)
_MIXTRAL = Layout(
    block="model.layers.{layer}.block_sparse_moe.",
    router="gate.weight",
    up_gate=("experts.{expert}.w1.weight", "experts.{expert}.w3.weight"),
    down="experts.{expert}.w2.weight",
)
_ERNIE = replace(_SEPARATE, vectors={"gate_correction_bias": "moe_statics.e_score_correction_bias"})
_ERNIE_PADDLE = replace(
    _ERNIE,
    block="ernie.layers.{layer}.mlp.",
    up_gate=("experts.{expert}.up_gate_proj.weight",),
    shared_up_gate=("shared_experts.up_gate_proj.weight",),
    router_is_in_out=True,
    experts_are_in_out=True,
)
_DEEPSEEK = replace(_SEPARATE, vectors={"gate_correction_bias": "gate.e_score_correction_bias"})
_GPT_OSS = Layout(
    router="router.weight",
    up_gate=("experts.gate_up_proj",),
    down="experts.down_proj",
    vectors={
        "gate_bias": "router.bias",
        "up_gate_proj_bias": "experts.gate_up_proj_bias",
        "down_proj_bias": "experts.down_proj_bias",
    },
    experts_are_in_out=True,
)

_SIZES = {
    "hidden_size": Key(("hidden_size",)),
    "moe_intermediate_size": Key(("intermediate_size",)),
    "num_experts": Key(("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")),
    "top_k": Key(("num_experts_per_tok", "moe_k", "experts_per_token")),
}
# Where a model also has dense layers, intermediate_size is theirs.
_MIXED_SIZES = {**_SIZES, "moe_intermediate_size": Key(("moe_intermediate_size",))}
_SILU = {"hidden_act": ("silu", "swish")}


def _deepseek_like(n_group: int, topk_group: int, factor: float) -> Family:
    return Family(
        (_DEEPSEEK,),
        {
            **_MIXED_SIZES,
            "scoring": "sigmoid",
            "use_correction_bias": True,
            "n_group": Key(("n_group",), int, n_group),
            "topk_group": Key(("topk_group",), int, topk_group),
            "renormalize": Key(("norm_topk_prob",), bool, True),
            "routed_scaling_factor": Key(("routed_scaling_factor",), float, factor),
        },
        shared_experts=Key(("n_shared_experts",), int, 1),
        assumes={**_SILU, "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
    )


FAMILIES = {
    "granitemoe": Family((_GRANITE,), _SIZES, assumes=_SILU),
    "mixtral": Family((_MIXTRAL,), _SIZES, assumes=_SILU),
    "qwen3_moe": Family(
        (_SEPARATE,),
        {**_MIXED_SIZES, "renormalize": Key(("norm_topk_prob",), bool, False)},
        assumes=_SILU,
    ),
    "ernie4_5_moe": Family(
        (_ERNIE, _ERNIE_PADDLE),
        {**_MIXED_SIZES, "use_correction_bias": True},
        shared_experts=Key(("moe_num_shared_experts",), int, 2),
        assumes={**_SILU, "moe_gate_act": ("softmax",)},
    ),
    "deepseek_v3": _deepseek_like(n_group=8, topk_group=4, factor=2.5),
    "glm4_moe": _deepseek_like(n_group=1, topk_group=1, factor=1.0),
    "gpt_oss": Family(
        (_GPT_OSS,),
        {**_SIZES, "activation": "swigluoai", "with_bias": True},
        assumes={"swiglu_limit": (7.0,), "swiglu_alpha": (1.702,)},
    ),
}
