"""The MoE functions of `fastdeploy.model_executor.ops.gpu`, with its current arguments and outputs.

They also run on the CPU.
"""

from __future__ import annotations

import paddle

from . import ops
from ._bindings import Tensor
from .ops import fused_expert_moe, moe_expert_reduce, moe_topk_select, noaux_tc

__all__ = [
    "fused_expert_moe",
    "moe_expert_dispatch",
    "moe_expert_ffn",
    "moe_expert_reduce",
    "moe_topk_select",
    "noaux_tc",
    "tritonmoe_preprocess_func",
]

tritonmoe_preprocess_func = ops.moe_align_block_size


def moe_expert_dispatch(
    input: Tensor,
    gating_output: Tensor,
    gating_correction_bias: Tensor | None,
    w4a8_in_scale: Tensor | None,
    moe_topk: int,
    group_moe: bool,
    moe_quant_type: str,
    topk_only_mode: bool,
) -> tuple[Tensor, ...]:
    """The six outputs of `fastdeploy_moe.moe_expert_dispatch`, and two more of shape [1].

    dequant_scale is 1, and max_tokens_per_expert is the largest number of rows of an expert.
    """
    outputs = ops.moe_expert_dispatch(
        input,
        gating_output,
        gating_correction_bias,
        w4a8_in_scale,
        moe_topk,
        group_moe,
        moe_quant_type,
        topk_only_mode,
    )
    sums = outputs[1]
    longest = paddle.diff(sums, prepend=paddle.zeros_like(sums[:1])).max(axis=0, keepdim=True)
    return (*outputs, paddle.ones_like(longest, "float32"), longest)


def moe_expert_ffn(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_proj_in_scale: Tensor | None,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_scale: Tensor | None,
    down_proj_in_scale: Tensor | None,
    expert_idx_per_token: Tensor | None,
    max_tokens_per_expert: Tensor | None,
    quant_method: str,
    used_in_ep_low_latency: bool,
    estimate_total_token_nums: int,
    hadamard_block_size: int,
    activation: str,
) -> Tensor:
    """The arguments that are not passed on serve only w4a8 and w4afp8, which are refused."""
    return ops.moe_expert_ffn(
        permute_input,
        tokens_expert_prefix_sum,
        up_gate_proj_weight,
        down_proj_weight,
        up_gate_proj_bias,
        up_gate_proj_scale,
        down_proj_scale,
        quant_method=quant_method,
        used_in_ep_low_latency=used_in_ep_low_latency,
        estimate_total_token_nums=estimate_total_token_nums,
        activation=activation,
    )
