// The warps that fill shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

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
    const int panel = tile.panel_of(team), stages = weight_stages_of<Format>(phase.product);
    if (panel < 0) continue;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ++in_flight, pipe.advance()) {
      for (; in_flight >= p.stages_in_flight; --in_flight, oldest.advance())
        oldest.wait_until_full();
      pipe.wait_until_empty();
      PanelLoader<Format, kWarp>::load(
          phase.weights, p.weight_cache_hint, pipe, memory.strips(team, pipe.stage()),
          memory.scales(team, pipe.stage()), [&](int i) {
            const int block = stage * kBlocksPerStage<Format> + i / kStrips;
            return strip_of<Format>(phase.product, tile.expert, panel, i % kStrips, block);
          });
    }
  }
}

// The scales of FP8 tokens: one for each row and stage.
template <class Format>
class TokenScales {
 public:
  __device__ TokenScales(const Product& product, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = tile.first_row + min(row_of(i), tile.rows - 1);
      const int64_t source = product.source_rows ? product.source_rows[row] : row;
      from_[i] = product.input.scales + source * product.input.float8_blocks();
    }
  }

  __device__ void copy(float* to, int block) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      __pipeline_memcpy_async(to + row_of(i), from_[i] + block, sizeof(float));
  }

 private:
  static constexpr int kEach = Format::kFloat8Inputs ? kMostRows<Format> / kTokenThreads : 0;
  static __device__ int row_of(int i) { return i * kTokenThreads + threadIdx.x % kTokenThreads; }

  std::array<const float*, kEach> from_;
};

// Tokens that lie scattered are gathered by both warps. Consecutive rows are a job for TMA.
template <class Format>
__device__ __forceinline__ void load_tokens(const Parameters& p, const SharedMemory<Format>& memory,
                                            const Tile& tile, Pipe& pipe, Scheduler& scheduler) {
  const PhaseParameters& phase = p.phases[tile.phase];
  constexpr int kBlocks = kBlocksPerStage<Format>;
  const TokenScales<Format> scales(phase.product, tile);
  const auto for_each_stage = [&](auto fill) {
    const int stages = token_stages_of<Format>(phase.product);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, pipe.advance()) {
      if (stage >= stages - 2) scheduler.before_stage(stages - stage, stages);
      fill(memory.tokens(pipe.stage()), stage * kBlocks);
      scales.copy(memory.token_scales(pipe.stage()), stage);
      pipe.mark_full_after_copies();
    }
  };

  if (phase.product.source_rows) {
    Gather<Format> gather(phase.product, tile.first_row, tile.rows, memory.token_addresses());
    return for_each_stage([&](char* to, int) {
      gather.template copy_next<kBlocks>(to, memory.token_block_bytes(),
                                         [&] { pipe.wait_until_empty(); });
    });
  }

  if (tile.phase == kDown) {
    if (lane_index() == 0) wait_for_activations(p, tile.row_tile);
    __syncwarp();
    ptx::fence_proxy_async(ptx::space_global);
  }
  constexpr int kRowsPerTurn = kTokenThreads / kWarp * RowMap::kBoxRows;
  const int first_row = threadIdx.x % kTokenThreads / kWarp * RowMap::kBoxRows;
  const int boxes = ceil_div(tile.rows - first_row, kRowsPerTurn);
  for_each_stage([&](char* to, int block) {
    pipe.wait_until_empty();
    if (boxes > 0 && cute::elect_one_sync()) {
      pipe.expect_bytes(kBlocks * boxes * RowMap::kBoxBytes);
#pragma unroll 1
      for (int row = first_row; row < tile.rows; row += kRowsPerTurn) {
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          const auto at =
              RowMap::box((block + b) * kBlockDepth, tile.first_row + row, tile.rows - row);
          const RowMap& from = b == 0 || block + b < phase.product.blocks() ? phase.input : p.zeros;
          cute::SM90_TMA_LOAD_3D::copy(&from.map, pipe.full(),
                                       uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                       to + b * memory.token_block_bytes() + row * kSwizzleBytes,
                                       at.byte, at.overhang, at.end_row);
        }
      }
    }
    __syncwarp();
  });
}

// The first of the two warps is also the scheduler, since it is the first to need each tile.
template <class Format>
__device__ void produce_tokens(const Parameters& p, const SharedMemory<Format>& memory,
                               bool schedules) {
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
