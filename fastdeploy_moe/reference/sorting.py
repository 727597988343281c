"""Tokens and slots in the order of their experts."""

import numpy as np

from .arrays import Array, as_rows
from .formats import quantize_rows
from .routing import moe_route


def permute(
    input: Array,
    topk_idx: Array,
    experts: int,
    w4a8_in_scale: Array | None = None,
    moe_quant_type: str = "w16a16",
) -> tuple[Array, Array, Array, Array]:
    """Dispatch's outputs 0, 1, 2 and 5 for a given routing."""
    ids = topk_idx.ravel()
    slot_of_row = np.argsort(ids, kind="stable")
    expert_of_row = ids[slot_of_row].astype(np.int32)
    rows = as_rows(input)[slot_of_row // topk_idx.shape[1]]
    if w4a8_in_scale is not None:
        rows = quantize_rows(rows, w4a8_in_scale[expert_of_row], moe_quant_type)
    prefix_sums = np.bincount(ids, minlength=experts).cumsum().astype(np.int64)
    row_of_slot = np.argsort(slot_of_row).reshape(topk_idx.shape).T
    return rows, prefix_sums, np.ascontiguousarray(row_of_slot, np.int32), expert_of_row


def moe_expert_dispatch(
    input: Array,
    gating_output: Array,
    gating_correction_bias: Array | None,
    w4a8_in_scale: Array | None,
    moe_topk: int,
    group_moe: bool = False,
    moe_quant_type: str = "w16a16",
    topk_only_mode: bool = False,
) -> tuple[Array, Array, Array, Array, Array, Array]:
    ids, weights = moe_route(
        gating_output,
        moe_topk,
        scoring="none" if topk_only_mode else "softmax",
        correction_bias=gating_correction_bias,
        group_moe=group_moe and not topk_only_mode,
    )
    rows, prefix_sums, row_of_slot, expert_of_row = permute(
        input, ids, gating_output.shape[-1], w4a8_in_scale, moe_quant_type
    )
    return rows, prefix_sums, row_of_slot, weights, ids, expert_of_row


def moe_align_block_size(
    topk_ids: Array, num_experts: int, block_size: int
) -> tuple[Array, Array, Array]:
    ids = topk_ids.ravel()
    capacity = ids.size + num_experts * (block_size - 1)
    sorted_ids = np.full(capacity, ids.size, np.int32)
    expert_ids = np.full(-(-capacity // block_size), -1, np.int32)
    block = 0
    for expert in np.unique(ids[ids >= 0]):
        slots = np.flatnonzero(ids == expert)
        blocks = -(-len(slots) // block_size)
        sorted_ids[block * block_size :][: len(slots)] = slots
        expert_ids[block : block + blocks] = expert
        block += blocks
    return sorted_ids, expert_ids, np.array([block * block_size], np.int32)
