"""The usual layer on PyTorch: sort and copy, torch._grouped_mm twice, gather and sum."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastdeploy_moe.benchmark.workload import Batch

BLOCK = 1024


@triton.jit
def _softmax_top_k(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    expert = tl.arange(0, WIDTH)
    scores = tl.load(logits + token * experts + expert, expert < experts, -float("inf"))
    scores = tl.exp(scores - tl.max(scores))
    scores = scores / tl.sum(scores)
    for slot in range(top_k):
        best, index = tl.max(scores, 0, return_indices=True)
        tl.store(ids + token * top_k + slot, index)
        tl.store(weights + token * top_k + slot, best)
        scores = tl.where(expert == index, -1.0, scores)


@triton.jit
def copy_row(
    x: tl.tensor,
    slot_of_row: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    row_of_slot: tl.tensor,
    hidden: tl.tensor,
    top_k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slot_of_row + row)
    if places is not None:
        row = tl.load(places + row)
    tl.store(row_of_slot + slot, row)
    for first in range(0, hidden, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(x + slot // top_k * hidden + column, column < hidden)
        tl.store(rows + row * hidden + column, values, column < hidden)


@triton.jit
def _swiglu(both: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + row * 2 * width + column, column < width).to(tl.float32)
    up = tl.load(both + (row * 2 + 1) * width + column, column < width).to(tl.float32)
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up, column < width)


@triton.jit
def _gather_and_sum(
    rows: tl.tensor,
    weights: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    weight_sum = 0.0
    for slot in tl.static_range(TOP_K):
        row = tl.load(row_of_slot + token * TOP_K + slot).to(tl.int64)
        weight = tl.load(weights + token * TOP_K + slot)
        total += weight * tl.load(rows + row * hidden + column, column < hidden).to(tl.float32)
        weight_sum += weight
    tl.store(out + token * hidden + column, total / weight_sum, column < hidden)


class Dispatched(NamedTuple):
    rows: torch.Tensor
    prefix_sums: torch.Tensor
    row_of_slot: torch.Tensor
    weights: torch.Tensor


@cache
def _expert_numbers(experts: int) -> torch.Tensor:
    return torch.arange(experts, dtype=torch.int16, device="cuda")


def sort_slots(batch: Batch) -> tuple[torch.Tensor, ...]:
    """Returns each row's expert and slot, the prefix sums, and the slots' weights."""
    tokens, experts = batch.logits.shape
    weights = batch.logits.new_empty(tokens, batch.top_k)
    ids = torch.empty_like(weights, dtype=torch.int16)  # short keys halve the sort's passes
    width = triton.next_power_of_2(experts)
    _softmax_top_k[(tokens,)](batch.logits, ids, weights, experts, batch.top_k, width, num_warps=1)
    sorted_ids, slot_of_row = ids.flatten().sort(stable=True)
    sums = torch.searchsorted(sorted_ids, _expert_numbers(experts), right=True, out_int32=True)
    return sorted_ids, slot_of_row, sums, weights


def sorted_dispatch(batch: Batch) -> Dispatched:
    """FastDeploy's four steps: softmax with top-k, a sort, a binary search, a block a row."""
    _, slot_of_row, sums, weights = sort_slots(batch)
    hidden = batch.x.shape[1]
    rows = batch.x.new_empty(len(slot_of_row), hidden)
    row_of_slot = torch.empty_like(weights, dtype=torch.int32)
    copy_row[(len(rows),)](
        batch.x, slot_of_row, None, rows, row_of_slot, hidden, batch.top_k, BLOCK
    )
    return Dispatched(rows, sums, row_of_slot, weights)


def swiglu(both: torch.Tensor) -> torch.Tensor:
    width = both.shape[1] // 2
    out = both.new_empty(len(both), width)
    block = min(BLOCK, triton.next_power_of_2(width))
    _swiglu[(len(both), triton.cdiv(width, block))](
        both, out, width, block, num_warps=max(1, block // 256)
    )
    return out


def plain_reduce(dispatched: Dispatched) -> torch.Tensor:
    rows, _, row_of_slot, weights = dispatched
    (tokens, top_k), hidden = weights.shape, rows.shape[1]
    out = rows.new_empty(tokens, hidden)
    _gather_and_sum[(tokens, triton.cdiv(hidden, BLOCK))](
        rows, weights, row_of_slot, out, hidden, top_k, BLOCK
    )
    return out


def matrices(batch: Batch) -> list[torch.Tensor]:
    """Views of shape [E,K,N]."""
    stored = batch.experts.up_gate_proj_weight, batch.experts.down_proj_weight
    return [weight.mT if batch.experts.layout == "nk" else weight for weight in stored]


def grouped_mm_layer(batch: Batch) -> torch.Tensor:
    """It has no fast path for float16, so it reads the same bits as bfloat16."""
    up_gate, down = (weight.view(torch.bfloat16) for weight in matrices(batch))
    dispatched = sorted_dispatch(batch)
    both = torch._grouped_mm(dispatched.rows.view(torch.bfloat16), up_gate, dispatched.prefix_sums)
    rows = torch._grouped_mm(swiglu(both), down, dispatched.prefix_sums)
    return plain_reduce(dispatched._replace(rows=rows))
