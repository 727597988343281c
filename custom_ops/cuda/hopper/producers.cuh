// The warps that fill shared memory.
#pragma once

#include "cuda/hopper/panel_loader.cuh"
#include "cuda/hopper/scheduler.cuh"

namespace moe::cuda::hopper {

// Weights depend on nothing, so they stream on while the tokens of the second product are awaited.
template <class Format>
__device__ void produce_weights(const Parameters& p, const SharedMemory<Format>& memory, int team) {
  TileQueue queue(memory.control());
  Pipe pipe = memory.weight_pipe(team), oldest = pipe;
  int in_flight = 0;
  for (Tile tile; (tile = queue.pop()).phase != kDone;) {
    const PhaseParameters& phase = p.phases[tile.phase];
    const int panel = tile.panel_of(team), blocks = phase.product.blocks();
    if (panel < 0) continue;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, ++in_flight, pipe.advance()) {
      for (; in_flight >= phase.stages_in_flight; --in_flight, oldest.advance()) oldest.wait_until_full();
      pipe.wait_until_empty();
      PanelLoader<Format, kWarp>::load(phase.weights, p.weight_cache_hint, pipe, memory.strip(team, pipe.stage(), 0),
                                       memory.scales(team, pipe.stage(), 0), [&](int strip) {
        return strip_of<Format>(phase.product, tile.expert, panel, strip, block);
      });
    }
  }
}

// Tokens that lie scattered are gathered by both warps. Consecutive rows are a job for TMA.
template <class Format>
__device__ __forceinline__ void load_tokens(const Parameters& p, const SharedMemory<Format>& memory,
                                            const Tile& tile, Pipe& pipe, Scheduler& scheduler) {
  const PhaseParameters& phase = p.phases[tile.phase];
  const auto for_each_stage = [&](auto fill) {
    const int blocks = phase.product.blocks();
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, pipe.advance()) {
      scheduler.before_stage(blocks - block, blocks);
      pipe.wait_until_empty();
      fill(memory.tokens(pipe.stage()), block);
    }
  };

  if (phase.product.source_rows) {
    const Gather gather(phase.product, tile.first_row, tile.rows, memory.control().token_addresses);
    return for_each_stage([&](char* to, int block) {
      gather.copy(to, block);
      pipe.mark_full_after_copies();
    });
  }

  if (lane_index() == 0 && tile.phase == kDown) wait_for_activations(p, tile.row_tile);
  __syncwarp();
  TRACE(48 + tile.phase);
  constexpr int kRowsPerTurn = kTokenThreads / kWarp * RowMap::kBoxRows;
  const int first_row = threadIdx.x % kTokenThreads / kWarp * RowMap::kBoxRows;
  const int boxes = ceil_div(tile.rows - first_row, kRowsPerTurn);
  for_each_stage([&](char* to, int block) {
    if (cute::elect_one_sync()) {
      pipe.mark_full_after_bytes(boxes * RowMap::kBoxBytes);
#pragma unroll 1
      for (int row = first_row; row < tile.rows; row += kRowsPerTurn) {
        const auto at = RowMap::box(block * kBlockDepth, tile.first_row + row, tile.rows - row);
        cute::SM90_TMA_LOAD_3D::copy(&phase.input.map, pipe.full(), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                     to + row * kSwizzleBytes, at.byte, at.overhang, at.end_row);
      }
    } else {
      pipe.mark_full();
    }
    __syncwarp();
  });
}

// The first of the two warps is also the scheduler, since it is the first to need each tile.
template <class Format>
__device__ void produce_tokens(const Parameters& p, const SharedMemory<Format>& memory, bool schedules) {
  TileQueue queue(memory.control());
  Pipe pipe = memory.token_pipe();
  Scheduler scheduler(p, schedules);
  while (true) {
    const Tile tile = schedules ? scheduler.next() : queue.pop();
    if (schedules) queue.push(tile);
    if (tile.phase == kDone) return;
    load_tokens(p, memory, tile, pipe, scheduler);
  }
}

}  // namespace moe::cuda::hopper
