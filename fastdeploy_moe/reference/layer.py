"""`FusedMoE`, from its configuration and its parameters."""

from collections.abc import Mapping

from ..config import SHARED, LayerConfig, expert_weights
from .arrays import Array, real_rows
from .experts import moe_experts, moe_shared_expert
from .routing import moe_route, sigmoid


def layer_route(
    config: LayerConfig, parameters: Mapping[str, Array], x: Array
) -> tuple[Array, Array]:
    return moe_route(
        real_rows(x) @ real_rows(parameters["gate_weight"]) + parameters.get("gate_bias", 0),
        config.top_k,
        scoring=config.scoring,
        correction_bias=parameters.get("gate_correction_bias"),
        n_group=config.n_group,
        topk_group=config.topk_group,
        renormalize=config.renormalize,
        routed_scaling_factor=config.routed_scaling_factor,
        group_score=config.group_score,
    )


def layer_output(
    config: LayerConfig,
    parameters: Mapping[str, Array],
    x: Array,
    quant_method: str = "none",
    shared_quant_method: str | None = None,
) -> Array:
    """By default the shared expert has the routed ones' format, unless it has no scales."""
    shared_output = None
    if config.shared_intermediate_size:
        if shared_quant_method is None:
            has_scales = "shared_down_proj_weight_scale" in parameters
            shared_quant_method = quant_method if has_scales else "none"
        activation = config.shared_activation or config.activation
        shared = expert_weights(SHARED, parameters, shared_quant_method, activation)
        shared_output = real_rows(moe_shared_expert(x, shared))
        if config.shared_expert_gate:
            shared_output *= sigmoid(real_rows(x) @ real_rows(parameters["shared_gate_weight"]))
    experts = expert_weights("", parameters, quant_method, config.activation)
    return moe_experts(x, *layer_route(config, parameters, x), experts, shared_output=shared_output)
