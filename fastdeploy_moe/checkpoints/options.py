"""The ways in which configs state a layer's options. Defaults are those of transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._arrays import Array
from ..activations import Activation
from ..config import LayerConfig
from .model_config import Key, ModelConfig

Option = Callable[[ModelConfig], Any]

SILU = ("silu", "swish")
_GATED = {
    **dict.fromkeys(SILU, "swiglu"),
    **dict.fromkeys(("gelu", "gelu_python"), "geglu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"), "geglu_tanh"),
}
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def gated(name: str = "hidden_act") -> Key:
    return Key(name, kind=str, default="silu", choices=_GATED)


def scoring(default: str, name: str = "scoring_func") -> Key:
    return Key(name, kind=str, default=default, choices=_SCORINGS)


def renormalize(default: bool, *aliases: str) -> Key:
    return Key("norm_topk_prob", *aliases, kind=bool, default=default)


def factor(default: float, *names: str) -> Key:
    return Key(*(names or ("routed_scaling_factor",)), kind=float, default=default)


def shared_width(*names: str) -> Key:
    return Key(*names, default=None)


def shared_count(width: Option, *names: str) -> Option:
    """So many experts of this width are one shared expert."""

    def read(config: ModelConfig) -> int | None:
        count = Key(*names, default=None, null=0)(config)
        return count and count * width(config)

    return read


def activation(name: str, **parameters: Option) -> Option:
    return lambda config: Activation(name, **{k: read(config) for k, read in parameters.items()})


SWIGLU_LIMIT = activation("swiglu_limit", limit=Key("swiglu_limit", kind=float, default=10.0))
SWIGLUOAI = activation(
    "swigluoai",
    alpha=Key("swiglu_alpha", kind=float, default=1.702),
    limit=Key("swiglu_limit", kind=float, default=7.0),
)
SOFT_CAP = activation(
    "swiglu_soft_cap",
    gate_cap=Key("mlp_gate_softcap", kind=float, default=4.0),
    up_cap=Key("mlp_up_softcap", kind=float, default=25.0),
)


def output_limit(*names: str) -> Option:
    """A limit for each layer, where 0 means none."""

    def read(config: ModelConfig) -> Activation | str:
        limit = Key(*names, kind=float, default=0, null=0, by_layer=True)(config)
        return Activation("swiglu_output_limit", limit=limit) if limit else "swiglu"

    return read


def deepseek_v2_groups(name: str) -> Option:
    grouped = {"greedy": False, "group_limited_greedy": True}
    method = Key("topk_method", kind=str, default="greedy", choices=grouped)
    return lambda config: Key(name)(config) if method(config) else 1


def deepseek_v3_scoring(config: ModelConfig) -> str:
    # PaddleFormers saves its defaults, "gready" and "softmax". The one block that runs with them
    # reads neither.
    if config.given("topk_method") != {"topk_method": "gready"}:
        config.require("topk_method", ("noaux_tc",))
        config.require("scoring_func", ("sigmoid",))
    return "sigmoid"


def ernie_renormalize(config: ModelConfig) -> bool:
    if not Key("moe_norm_gate_logits", kind=bool, default=True)(config):
        return False
    if (least := Key("moe_norm_min", kind=float, default=0)(config)) > 1e-12:
        raise ValueError(
            f"config.json's moe_norm_min must be at most 1e-12, but is {least}: "
            "the layer divides the weights by their sum, however small"
        )
    return True


def ernie_experts(config: ModelConfig) -> int:
    experts: int = Key("moe_num_experts", "num_experts")(config)
    # PaddleFormers lets an expert take capacity / E of the tokens. The first value is training's.
    capacity = Key("moe_capacity", kind=list, default=[], null=[])(config)
    if any(isinstance(value, int | float) and value < experts for value in capacity[1:]):
        raise ValueError(
            f"config.json's moe_capacity must be at least the {experts} experts, but is "
            f"{capacity}: PaddleFormers would drop tokens, and the layer never does"
        )
    return experts


def ernie_text_width(config: ModelConfig) -> Any:
    return next(iter(Key("moe_intermediate_size", kind=list)(config)), None)


def cohere_renormalize(config: ModelConfig) -> bool:
    is_softmax = scoring("softmax", "expert_selection_fn")(config) == "softmax"
    return bool(is_softmax or renormalize(True)(config))


def cohere_averages(config: ModelConfig) -> bool:
    averages = {"sum": False, "average": True}
    strategy = Key(
        "shared_expert_combination_strategy", kind=str, default="average", choices=averages
    )
    return bool(Key("num_shared_experts", default=0)(config) and strategy(config))


def check_zero_mask(config: LayerConfig, parameters: Mapping[str, Array]) -> None:
    """Where losing groups score 0, their experts beat those that a bias takes below 0."""
    if config.topk_group < config.n_group and config.num_experts % config.n_group == 0:
        safe = (parameters["gate_correction_bias"] >= 0).reshape(config.n_group, -1).sum(axis=1)
        if np.sort(safe)[: config.topk_group].sum() < config.top_k:
            raise ValueError(
                "this model gives the experts outside its topk_group groups a score of 0, and its "
                "e_score_correction_bias is so negative that they can win"
            )
