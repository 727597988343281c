"""The MoE functions that Paddle 3.0 had in `paddle.incubate.nn.functional`, for its callers."""

from __future__ import annotations

from . import ops
from ._bindings import Tensor, errors_rename

__all__ = ["fused_moe", "moe_dispatch", "moe_ffn", "moe_reduce"]

_WEIGHT_NAMES = {
    "up_gate_proj_weight": "ffn1_weight",
    "up_gate_proj_bias": "ffn1_bias",
    "up_gate_proj_scale": "ffn1_scale",
    "down_proj_weight": "ffn2_weight",
    "down_proj_bias": "ffn2_bias",
    "down_proj_scale": "ffn2_scale",
}


@errors_rename(
    gating_output="gate_weight",
    topk_idx="the routing chosen from gate_weight",
    top_k="moe_topk",
    renormalize="norm_topk_prob",
    **_WEIGHT_NAMES,
)
def fused_moe(
    x: Tensor,
    gate_weight: Tensor,
    ffn1_weight: Tensor,
    ffn2_weight: Tensor,
    ffn1_bias: Tensor | None = None,
    ffn1_scale: Tensor | None = None,
    ffn2_bias: Tensor | None = None,
    ffn2_scale: Tensor | None = None,
    quant_method: str = "None",
    moe_topk: int = 2,
    norm_topk_prob: bool = True,
    group_moe: bool = False,
) -> Tensor:
    """The whole layer. Despite its name, gate_weight holds the router's logits, [B,S,E]."""
    return ops.apply_softmax_routed_experts(
        x,
        gate_weight,
        ffn1_weight,
        ffn2_weight,
        moe_topk,
        norm_topk_prob,
        group_moe,
        up_gate_proj_bias=ffn1_bias,
        down_proj_bias=ffn2_bias,
        up_gate_proj_scale=ffn1_scale,
        down_proj_scale=ffn2_scale,
        quant_method=quant_method,
    )


@errors_rename(input="x")
def moe_dispatch(
    x: Tensor,
    gating_output: Tensor,
    moe_topk: int,
    group_moe: bool = False,
    topk_only_mode: bool = False,
) -> tuple[Tensor, ...]:
    """The first five outputs of `moe_expert_dispatch`."""
    return ops.moe_expert_dispatch(
        x, gating_output, None, None, moe_topk, group_moe, topk_only_mode=topk_only_mode
    )[:5]


@errors_rename(tokens_expert_prefix_sum="token_nums_per_expert", **_WEIGHT_NAMES)
def moe_ffn(
    permute_input: Tensor,
    token_nums_per_expert: Tensor,
    ffn1_weight: Tensor,
    ffn2_weight: Tensor,
    ffn1_bias: Tensor | None = None,
    ffn1_scale: Tensor | None = None,
    ffn2_scale: Tensor | None = None,
    quant_method: str = "None",
) -> Tensor:
    """`moe_expert_ffn`. Despite its name, token_nums_per_expert holds the prefix sums."""
    return ops.moe_expert_ffn(
        permute_input,
        token_nums_per_expert,
        ffn1_weight,
        ffn2_weight,
        ffn1_bias,
        ffn1_scale,
        ffn2_scale,
        quant_method=quant_method,
    )


@errors_rename(top_k_weight="expert_scales_float", **_WEIGHT_NAMES)
def moe_reduce(
    ffn_out: Tensor,
    expert_scales_float: Tensor,
    permute_indices_per_token: Tensor,
    top_k_indices: Tensor,
    ffn2_bias: Tensor | None = None,
    norm_topk_prob: bool = False,
    routed_scaling_factor: float = 1.0,
) -> Tensor:
    """`moe_expert_reduce`."""
    return ops.moe_expert_reduce(
        ffn_out,
        expert_scales_float,
        permute_indices_per_token,
        top_k_indices,
        ffn2_bias,
        norm_topk_prob,
        routed_scaling_factor,
    )
