"""Our ways from logits to the output."""

from typing import Any

import torch

import fastdeploy_moe as moe
from fastdeploy_moe.benchmark.workload import Batch


def fused_layer(batch: Batch, **options: Any) -> torch.Tensor:
    return moe.moe_experts(batch.x, *batch.route(), batch.experts, **options)


def dispatch(batch: Batch) -> tuple[torch.Tensor, ...]:
    return moe.moe_expert_dispatch(batch.x, batch.logits, None, None, batch.top_k)


def reduce(dispatched: tuple[torch.Tensor, ...]) -> torch.Tensor:
    rows, _, row_of_slot, weights, ids, _ = dispatched
    return moe.moe_expert_reduce(rows, weights, row_of_slot, ids, norm_topk_prob=True)


def three_ops(batch: Batch) -> torch.Tensor:
    rows, prefix_sums, *rest = dispatch(batch)
    return reduce((moe.moe_expert_ffn(rows, prefix_sums, batch.experts), prefix_sums, *rest))
