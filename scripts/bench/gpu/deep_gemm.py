"""The layer on DeepGEMM, with each expert's rows padded to its tile."""

import importlib
import importlib.util
from collections.abc import Callable

import torch

from fastdeploy_moe.benchmark.workload import Batch

from .peers import BLOCK, Dispatched, copy_row, matrices, plain_reduce, sort_slots, swiglu

IS_INSTALLED = importlib.util.find_spec("deep_gemm") is not None
TILE = 128
# Below this, padding is most of its work, and it has other layouts for that.
LEAST_TOKENS = 4096


def _multiply(rows: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    out = rows.new_empty(len(rows), weights.shape[1])
    deep_gemm = importlib.import_module("deep_gemm")
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(rows, weights, out, experts)
    return out


def layer(batches: list[Batch]) -> Callable[[Batch], torch.Tensor]:
    """Holds each copy of the weights as [E,N,K], for as long as it is kept."""
    one_of_each = {batch.experts: batch for batch in batches}
    stacks = {key: [w.mT.contiguous() for w in matrices(b)] for key, b in one_of_each.items()}
    return lambda batch: _layer(batch, *stacks[batch.experts])


def _layer(batch: Batch, up_gate: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    sorted_ids, slot_of_row, sums, weights = sort_slots(batch)
    counts = sums.diff(prepend=sums.new_zeros(1))
    padding = -counts % TILE
    ids = sorted_ids.int()
    places = torch.arange(len(ids), device="cuda") + (padding.cumsum(0) - padding)[ids]
    capacity = (len(ids) + len(sums) * (TILE - 1)) // TILE * TILE
    expert_of_row = ids.new_full((capacity,), -1).scatter_(0, places, ids)

    hidden = batch.x.shape[1]
    rows = batch.x.new_empty(capacity, hidden)
    row_of_slot = torch.empty_like(weights, dtype=torch.int32)
    copy_row[(len(ids),)](
        batch.x, slot_of_row, places, rows, row_of_slot, hidden, batch.top_k, BLOCK
    )
    both = _multiply(rows, up_gate, expert_of_row)
    rows = _multiply(swiglu(both), down, expert_of_row)
    return plain_reduce(Dispatched(rows, sums, row_of_slot, weights))
