"""Applying experts to rows, and combining the results."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..experts import ExpertWeights
from .activations import activate
from .arrays import Array, as_rows, real_rows
from .formats import dequantize
from .routing import SUM_EPSILON, moe_route, sigmoid


@dataclass
class Projection:
    experts: ExpertWeights
    name: str

    def matrix(self, expert: int, inputs: int) -> Array:
        """One expert's [K,N], in float64."""
        parts = {
            part: tensor[expert : expert + 1]
            for part in ("weight", "scale", "zero_point", "global_scale")
            if (tensor := getattr(self.experts, f"{self.name}_{part}")) is not None
        }
        weight, scale = parts.pop("weight"), parts.pop("scale", None)
        if scale is None and self.experts.layout == "nk":
            weight = weight.swapaxes(1, 2)
        (matrix,) = dequantize(weight, scale, self.experts.quant_method, inputs=inputs, **parts)
        return np.asarray(matrix)

    def __call__(self, rows: Array, expert: int) -> Array:
        result = real_rows(rows) @ self.matrix(expert, rows.shape[-1])
        bias = getattr(self.experts, f"{self.name}_bias")
        return result if bias is None else result + real_rows(bias[expert])


def moe_experts(
    x: Array,
    topk_idx: Array,
    topk_weight: Array,
    up_gate_proj_weight: Array | ExpertWeights,
    down_proj_weight: Array | None = None,
    *,
    expert_map: Array | None = None,
    shared_output: Array | None = None,
    batch_invariant: bool = False,
    **fields: Any,
) -> Array:
    """`fields` are those of `ExpertWeights`."""
    if isinstance(up_gate_proj_weight, ExpertWeights):
        experts = up_gate_proj_weight
    else:
        experts = ExpertWeights(up_gate_proj_weight, down_proj_weight, **fields)
    up_gate, down = Projection(experts, "up_gate_proj"), Projection(experts, "down_proj")
    rows, ids, weights = as_rows(x), as_rows(topk_idx), real_rows(topk_weight)
    if expert_map is not None:
        ids = np.where(ids < 0, -1, expert_map[np.maximum(ids, 0)])
    output = np.zeros(rows.shape) if shared_output is None else real_rows(shared_output)
    for expert in np.unique(ids[ids >= 0]):
        chosen = ids == expert
        tokens = chosen.any(axis=1)
        # A token may name one expert in several slots.
        weight = np.where(chosen, weights, 0)[tokens].sum(axis=1, keepdims=True)
        activated = activate(up_gate(rows[tokens], expert), experts.activation)
        output[tokens] += weight * down(activated, expert)
    return output.reshape(x.shape)


def _one_expert_a_row(x: Array, experts: Array, *weights: Any, **fields: Any) -> Array:
    ids = experts.reshape(-1, 1)
    return moe_experts(x, ids, np.ones(ids.shape), *weights, **fields)


def moe_expert_ffn(
    permute_input: Array,
    tokens_expert_prefix_sum: Array,
    *weights: Any,
    used_in_ep_low_latency: bool = False,
    estimate_total_token_nums: int = -1,
    **fields: Any,
) -> Array:
    """The weights are as in `moe_experts`. Rows that belong to no expert are zero."""
    counts = tokens_expert_prefix_sum
    if used_in_ep_low_latency:
        used = np.arange(permute_input.shape[1]) < counts[:, None]
        experts = np.where(used, np.arange(len(counts))[:, None], -1)
    else:
        rows = np.arange(len(as_rows(permute_input)))
        experts = np.where(rows < counts[-1], np.searchsorted(counts, rows, side="right"), -1)
    return _one_expert_a_row(permute_input, experts, *weights, **fields)


def moe_shared_expert(x: Array, *weights: Any, **fields: Any) -> Array:
    """The weights are as in `moe_experts`."""
    return _one_expert_a_row(x, np.zeros(x.shape[:-1], np.int32), *weights, **fields)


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


def moe_block(
    x: Array,
    gate_weight: Array,
    experts: ExpertWeights,
    *,
    gate_bias: Array | None = None,
    shared: ExpertWeights | None = None,
    shared_gate_weight: Array | None = None,
    expert_map: Array | None = None,
    batch_invariant: bool = False,
    **routing: Any,
) -> Array:
    """`routing` is `top_k` and the options of `moe_route`."""
    rows = real_rows(x)
    logits = rows @ real_rows(gate_weight) + (0 if gate_bias is None else real_rows(gate_bias))
    addend = None if shared is None else moe_shared_expert(rows, shared)
    if shared_gate_weight is not None:
        addend = addend * sigmoid(rows @ real_rows(shared_gate_weight))
    ids, weights = moe_route(logits, **routing)
    return moe_experts(x, ids, weights, experts, expert_map=expert_map, shared_output=addend)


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
