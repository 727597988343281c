"""Mixture-of-Experts inference for PaddlePaddle."""

from .ops import (
    fused_expert_moe,
    moe_align_block_size,
    moe_expert_dispatch,
    moe_expert_ffn,
    moe_expert_reduce,
    moe_experts,
    moe_route,
    moe_shared_expert,
    moe_topk_select,
    noaux_tc,
)

__all__ = [
    "fused_expert_moe",
    "moe_align_block_size",
    "moe_expert_dispatch",
    "moe_expert_ffn",
    "moe_expert_reduce",
    "moe_experts",
    "moe_route",
    "moe_shared_expert",
    "moe_topk_select",
    "noaux_tc",
]
