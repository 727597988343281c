// The warps that fill shared memory.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/ffn/token_gather.cuh"
#include "cuda/hopper/scheduler.cuh"

namespace moe::cuda::hopper {

template <class Format>
inline constexpr bool kWeightsUseCopies = !Format::kBoxed || Format::kScaled;
template <class Format>
inline constexpr int kWeightArrivals = Format::kBoxed + (kWeightsUseCopies<Format> ? kWarp : 0);

// Weights depend on nothing, so they stream on while the tokens of the second product are awaited.
template <class Format>
__device__ void produce_weights(const Parameters& p, const SharedMemory<Format>& memory, int team) {
  TileQueue queue(memory.control());
  Pipe pipe = memory.weight_pipe(team);
  for (Tile tile; (tile = queue.pop()).phase != kDone;) {
    const PhaseParameters& phase = p.phases[tile.phase];
    const Product& product = phase.product;
    const int panel = tile.first_panel + team;
    if (panel >= product.panels()) continue;
    for (int block = 0; block < product.blocks(); ++block, pipe.advance()) {
      const auto strip_of = [&](int strip) {
        return Strip{product.weights, tile.expert, product.strip_column(panel, strip), block};
      };
      pipe.wait_until_empty();
      if constexpr (Format::kBoxed) {
        if (cute::elect_one_sync()) {
          pipe.mark_full_after_bytes(memory.kWeightStageBytes);
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            const BoxOrigin origin = Format::origin(strip_of(strip).column, block);
            cute::SM90_TMA_LOAD_3D::copy(&phase.weights, pipe.full(), p.weight_cache_hint,
                                         memory.strip(team, pipe.stage(), strip), origin.byte,
                                         origin.row, tile.expert);
          }
        }
      } else {
#pragma unroll 1
        for (int strip = 0; strip < kStrips; ++strip) {
          Format::template copy_strip<kWarp>(memory.strip(team, pipe.stage(), strip), strip_of(strip));
        }
      }
      if (const int strip = lane_index() / 8; strip < kStrips) {
        Format::copy_scales(memory.scales(team, pipe.stage(), strip), strip_of(strip), lane_index() % 8);
      }
      if constexpr (kWeightsUseCopies<Format>) pipe.mark_full_after_copies();
    }
  }
}

// `nearly_done` is called before the tile's last stage.
template <class Format, class NearlyDone>
__device__ __forceinline__ void load_tokens(const Parameters& p, const SharedMemory<Format>& memory,
                                            const Tile& tile, Pipe& pipe, NearlyDone nearly_done) {
  const PhaseParameters& phase = p.phases[tile.phase];
  const TokenGather<kTokenThreads, kMostRows<Format>> gather(phase.product, tile.first_row, tile.rows);
  if (tile.phase == kDown) wait_for_activations(p, tile.row_tile);
  const bool tma = (p.flags & kTmaTokens) && !phase.product.source_rows;
  if (tma) ptx::fence_proxy_async(ptx::space_global);
  for (int block = 0; block < phase.product.blocks(); ++block, pipe.advance()) {
    if (block == phase.product.blocks() - 1) nearly_done();
    pipe.wait_until_empty();
    if (tma) {
      if (threadIdx.x % kTokenThreads == 0) {
        pipe.mark_full_after_bytes(ceil_div(tile.rows, RowMap::kBoxRows) * RowMap::kBoxBytes);
        for (int row = 0; row < tile.rows; row += RowMap::kBoxRows) {
          const auto at = RowMap::box(block * kBlockDepth, tile.first_row + row, tile.rows - row);
          cute::SM90_TMA_LOAD_3D::copy(&phase.input.map, pipe.full(), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                       memory.tokens(pipe.stage()) + row * kSwizzleBytes, at.byte, at.overhang, at.end_row);
        }
      } else {
        pipe.mark_full();
      }
      __syncwarp();
    } else {
      gather.copy(memory.tokens(pipe.stage()), block);
      pipe.mark_full_after_copies();
    }
  }
}

// The first of the two warps is also the scheduler, since it is the first to need each tile.
template <class Format>
__device__ void produce_tokens(const Parameters& p, const SharedMemory<Format>& memory, bool schedules) {
  TileQueue queue(memory.control());
  Pipe pipe = memory.token_pipe();
  Scheduler scheduler(p, schedules);
  while (true) {
    const Tile tile = schedules ? scheduler.tile_of_ticket() : queue.pop();
    if (schedules) queue.push(tile);
    if (tile.phase == kDone) return;
    load_tokens(p, memory, tile, pipe, [&] { scheduler.draw_ticket(); });
  }
}

}  // namespace moe::cuda::hopper
