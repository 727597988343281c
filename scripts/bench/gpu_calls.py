"""The calls of ours that the GPU benchmark times."""

from typing import Any

import torch

import fastdeploy_moe as moe

from .gpu_problems import Batch


def route(batch: Batch) -> Any:
    return moe.moe_route(batch.logits, batch.top_k, renormalize=True)


def fused_layer(batch: Batch, **options: Any) -> torch.Tensor:
    ids, slot_weights = route(batch)
    weights = batch.weights
    options |= weights.options()
    return moe.moe_experts(batch.x, ids, slot_weights, weights.up_gate, weights.down, **options)


def dispatch(batch: Batch) -> tuple[torch.Tensor, ...]:
    return moe.moe_expert_dispatch(batch.x, batch.logits, None, None, batch.top_k)


def reduce(dispatched: tuple[torch.Tensor, ...]) -> torch.Tensor:
    rows, _, row_of_slot, weights, ids, _ = dispatched
    return moe.moe_expert_reduce(rows, weights, row_of_slot, ids, norm_topk_prob=True)


def three_ops(batch: Batch) -> torch.Tensor:
    rows, prefix_sums, *rest = dispatch(batch)
    weights = batch.weights
    rows = moe.moe_expert_ffn(rows, prefix_sums, weights.up_gate, weights.down, **weights.options())
    return reduce((rows, prefix_sums, *rest))
