"""`FusedMoE`, from its configuration and its parameters."""

from collections.abc import Mapping

from ..config import LayerConfig
from .arrays import Array, real_rows
from .experts import moe_experts, moe_shared_expert
from .routing import moe_route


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
    )


def layer_output(
    config: LayerConfig, parameters: Mapping[str, Array], x: Array, quant_method: str = "none"
) -> Array:
    shared_output = None
    if config.shared_intermediate_size:
        scale = parameters.get("shared_up_gate_proj_weight_scale")
        shared_output = moe_shared_expert(
            x,
            parameters["shared_up_gate_proj_weight"],
            parameters["shared_down_proj_weight"],
            up_gate_proj_scale=scale,
            down_proj_scale=parameters.get("shared_down_proj_weight_scale"),
            quant_method="none" if scale is None else quant_method,
            activation=config.activation,
        )
    return moe_experts(
        x,
        *layer_route(config, parameters, x),
        parameters["up_gate_proj_weight"],
        parameters["down_proj_weight"],
        up_gate_proj_bias=parameters.get("up_gate_proj_bias"),
        down_proj_bias=parameters.get("down_proj_bias"),
        up_gate_proj_scale=parameters.get("up_gate_proj_weight_scale"),
        down_proj_scale=parameters.get("down_proj_weight_scale"),
        quant_method=quant_method,
        activation=config.activation,
        shared_output=shared_output,
    )
