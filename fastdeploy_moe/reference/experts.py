"""Applying experts to rows, and combining the results."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array, as_rows, real_rows
from .formats import dequantize
from .routing import SUM_EPSILON, moe_route, sigmoid


def swiglu(hidden: Array) -> Array:
    gate, up = np.split(hidden, 2, axis=1)
    return gate * sigmoid(gate) * up


def swigluoai(hidden: Array) -> Array:
    gate, up = np.minimum(hidden[:, 0::2], 7), np.clip(hidden[:, 1::2], -7, 7)
    return (up + 1) * gate * sigmoid(1.702 * gate)


ACTIVATIONS = {"swiglu": swiglu, "swigluoai": swigluoai}


@dataclass
class Projection:
    weight: Array
    bias: Array | None
    scale: Array | None
    quant_method: str

    def __call__(self, rows: Array, expert: int) -> Array:
        one = slice(expert, expert + 1)
        scale = None if self.scale is None else self.scale[one]
        result = real_rows(rows) @ dequantize(self.weight[one], scale, self.quant_method)[0]
        return result if self.bias is None else result + real_rows(self.bias[one])


def moe_experts(
    x: Array,
    topk_idx: Array,
    topk_weight: Array,
    up_gate_proj_weight: Array,
    down_proj_weight: Array,
    *,
    up_gate_proj_bias: Array | None = None,
    down_proj_bias: Array | None = None,
    up_gate_proj_scale: Array | None = None,
    down_proj_scale: Array | None = None,
    quant_method: str = "none",
    activation: str = "swiglu",
    expert_map: Array | None = None,
    shared_output: Array | None = None,
) -> Array:
    up_gate = Projection(up_gate_proj_weight, up_gate_proj_bias, up_gate_proj_scale, quant_method)
    down = Projection(down_proj_weight, down_proj_bias, down_proj_scale, quant_method)
    rows, ids, weights = as_rows(x), as_rows(topk_idx), real_rows(topk_weight)
    if expert_map is not None:
        ids = np.where(ids < 0, -1, expert_map[np.maximum(ids, 0)])
    output = np.zeros(rows.shape) if shared_output is None else real_rows(shared_output)
    for expert in np.unique(ids[ids >= 0]):
        chosen = ids == expert
        tokens = chosen.any(axis=1)
        # A token may name one expert in several slots.
        weight = np.where(chosen, weights, 0)[tokens].sum(axis=1, keepdims=True)
        output[tokens] += weight * down(
            ACTIVATIONS[activation](up_gate(rows[tokens], expert)), expert
        )
    return output.reshape(x.shape)


def _one_expert_a_row(
    x: Array, experts: Array, up_gate: Array, down: Array, **options: Any
) -> Array:
    ids = experts.reshape(-1, 1)
    return moe_experts(x, ids, np.ones(ids.shape), up_gate, down, **options)


def moe_expert_ffn(
    permute_input: Array,
    tokens_expert_prefix_sum: Array,
    up_gate_proj_weight: Array,
    down_proj_weight: Array,
    *,
    used_in_ep_low_latency: bool = False,
    **options: Any,
) -> Array:
    """`options` are those of `moe_experts`. Rows that belong to no expert are zero."""
    counts = tokens_expert_prefix_sum
    if used_in_ep_low_latency:
        used = np.arange(permute_input.shape[1]) < counts[:, None]
        experts = np.where(used, np.arange(len(counts))[:, None], -1)
    else:
        rows = np.arange(len(as_rows(permute_input)))
        experts = np.where(rows < counts[-1], np.searchsorted(counts, rows, side="right"), -1)
    return _one_expert_a_row(
        permute_input, experts, up_gate_proj_weight, down_proj_weight, **options
    )


def moe_shared_expert(
    x: Array, up_gate_proj_weight: Array, down_proj_weight: Array, **options: Any
) -> Array:
    """`options` are those of `moe_experts`."""
    experts = np.zeros(x.shape[:-1], np.int32)
    return _one_expert_a_row(x, experts, up_gate_proj_weight, down_proj_weight, **options)


def moe_expert_reduce(
    ffn_out: Array,
    top_k_weight: Array,
    permute_indices_per_token: Array,
    top_k_indices: Array,
    down_proj_bias: Array | None = None,
    norm_topk_prob: bool = False,
    routed_scaling_factor: float = 1.0,
) -> Array:
    rows, ids, row_of_slot = as_rows(ffn_out), as_rows(top_k_indices), permute_indices_per_token.T
    used = (ids >= 0) & (row_of_slot >= 0)
    weights = np.where(used, real_rows(top_k_weight), 0)
    output = np.zeros((len(ids), rows.shape[1]))
    for slot, tokens in enumerate(used.T):
        values = real_rows(rows[row_of_slot[tokens, slot]])
        if down_proj_bias is not None:
            values += real_rows(down_proj_bias[ids[tokens, slot]])
        output[tokens] += weights[tokens, slot, None] * values
    if norm_topk_prob:
        output /= weights.sum(axis=1, keepdims=True) + SUM_EPSILON
    return output * routed_scaling_factor


def fused_expert_moe(
    input: Array,
    gate_weight: Array,
    up_gate_proj_weight: Array,
    down_proj_weight: Array,
    *,
    moe_topk: int,
    norm_topk_prob: bool,
    group_moe: bool,
    **options: Any,
) -> Array:
    """`options` are those of `moe_experts`."""
    logits = real_rows(input) @ real_rows(gate_weight)
    ids, weights = moe_route(logits, moe_topk, renormalize=norm_topk_prob, group_moe=group_moe)
    return moe_experts(input, ids, weights, up_gate_proj_weight, down_proj_weight, **options)
