"""The layer on DeepGEMM, with each expert's rows padded to its tile."""

import importlib
import importlib.util
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from fastdeploy_moe.benchmark.workload import Batch

from .peers import BLOCK, Dispatched, copy_row, matrices, plain_reduce, sort_slots, swiglu

IS_INSTALLED = importlib.util.find_spec("deep_gemm") is not None
TILE = 128
FP8_BLOCK = 128
# Below this, padding is most of its work, and it has other layouts for that.
LEAST_TOKENS = 4096

Scaled = tuple[torch.Tensor, torch.Tensor]  # FP8 values, and the scales of their blocks


def _padded_places(
    sorted_ids: torch.Tensor, sums: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns where each sorted row goes, and the expert of each place: -1 for padding."""
    counts = sums.diff(prepend=sums.new_zeros(1))
    padding = -counts % TILE
    ids = sorted_ids.int()
    places = torch.arange(len(ids), device="cuda") + (padding.cumsum(0) - padding)[ids]
    capacity = (len(ids) + len(sums) * (TILE - 1)) // TILE * TILE
    return places, ids.new_full((capacity,), -1).scatter_(0, places, ids)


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
    places, expert_of_row = _padded_places(sorted_ids, sums)
    hidden = batch.x.shape[1]
    rows = batch.x.new_empty(len(expert_of_row), hidden)
    row_of_slot = torch.empty_like(weights, dtype=torch.int32)
    copy_row[(len(places),)](
        batch.x, slot_of_row, places, rows, row_of_slot, hidden, batch.top_k, BLOCK
    )
    both = _multiply(rows, up_gate, expert_of_row)
    rows = _multiply(swiglu(both), down, expert_of_row)
    return plain_reduce(Dispatched(rows, sums, row_of_slot, weights))


@triton.jit
def _round_to_fp8(
    source: tl.tensor,
    places: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    sources: tl.tensor,
    capacity: tl.tensor,
    width: tl.tensor,
    COPIES: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes a row to each of its places. If GATED, it is the SwiGLU of the row at that place."""
    row = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), sources - 1).to(tl.int64)
    block = tl.program_id(0)
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if GATED:
        gates = source + tl.load(places + row)[:, None] * 2 * width + column
        gate = tl.load(gates, column < width, 0.0).to(tl.float32)
        values = gate * tl.sigmoid(gate) * tl.load(gates + width, column < width, 0.0)
    else:
        values = tl.load(source + row[:, None] * width + column, column < width, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / 448
    rounded = (values * (1 / scale)[:, None]).to(tl.float8e4nv)
    for copy in tl.static_range(COPIES):
        place = tl.load(places + row * COPIES + copy)
        tl.store(codes + place[:, None] * width + column, rounded, column < width)
        tl.store(scales + block * capacity + place, scale)


def _rounded(source: torch.Tensor, places: torch.Tensor, capacity: int, gated: bool) -> Scaled:
    """`places` is [rows, copies]. The scales are column-major, or DeepGEMM would transpose them."""
    (sources, copies), width, rows = places.shape, source.shape[1] // (1 + gated), 16
    blocks = triton.cdiv(width, FP8_BLOCK)
    codes = source.new_empty(capacity, width, dtype=torch.float8_e4m3fn)
    scales = source.new_empty(blocks, capacity, dtype=torch.float32)
    _round_to_fp8[(blocks, triton.cdiv(sources, rows))](
        source, places, codes, scales, sources, capacity, width, copies, gated, rows, FP8_BLOCK
    )
    return codes, scales.T


def _multiply_fp8(rows: Scaled, weights: Scaled, experts: torch.Tensor) -> torch.Tensor:
    codes, scales = weights
    out = codes.new_empty(len(experts), codes.shape[1], dtype=torch.bfloat16)
    importlib.import_module("deep_gemm").m_grouped_fp8_gemm_nt_contiguous(
        rows, (codes.view(torch.float8_e4m3fn), scales), out, experts
    )
    return out


def fp8_layer(batch: Batch) -> torch.Tensor:
    """For block_wise_fp8. The copy and the SwiGLU round as they go."""
    sorted_ids, slot_of_row, sums, weights = sort_slots(batch)
    places, expert_of_row = _padded_places(sorted_ids, sums)
    row_of_slot = torch.empty_like(places).scatter_(0, slot_of_row, places).view_as(weights)
    capacity, experts = len(expert_of_row), batch.experts
    rows = _rounded(batch.x, row_of_slot, capacity, gated=False)
    up_gate = experts.up_gate_proj_weight, experts.up_gate_proj_scale
    both = _multiply_fp8(rows, up_gate, expert_of_row)
    rows = _rounded(both, places[:, None], capacity, gated=True)
    out = _multiply_fp8(rows, (experts.down_proj_weight, experts.down_proj_scale), expert_of_row)
    return plain_reduce(Dispatched(out, sums, row_of_slot, weights))
