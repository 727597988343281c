"""The MoE functions that Paddle 3.0 had in `paddle.incubate.nn.functional`, for its callers."""

from __future__ import annotations

from ._bindings import Tensor, run

__all__ = ["fused_moe", "moe_dispatch", "moe_ffn", "moe_reduce"]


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
    weights = (ffn1_weight, ffn2_weight, ffn1_bias, ffn1_scale, ffn2_bias, ffn2_scale)
    options = (quant_method, moe_topk, norm_topk_prob, group_moe)
    return run("incubate_fused_moe", x, gate_weight, *weights, *options)[2]


def moe_dispatch(
    x: Tensor,
    gating_output: Tensor,
    moe_topk: int,
    group_moe: bool = False,
    topk_only_mode: bool = False,
) -> tuple[Tensor, ...]:
    """The first five outputs of `moe_expert_dispatch`."""
    outputs = run("incubate_moe_dispatch", x, gating_output, moe_topk, group_moe, topk_only_mode)
    return tuple(outputs[:5])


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
    weights = (ffn1_weight, ffn2_weight, ffn1_bias, ffn1_scale, ffn2_scale)
    return run("incubate_moe_ffn", permute_input, token_nums_per_expert, *weights, quant_method)[0]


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
    tensors = (ffn_out, expert_scales_float, permute_indices_per_token, top_k_indices, ffn2_bias)
    return run("incubate_moe_reduce", *tensors, norm_topk_prob, routed_scaling_factor)[0]
