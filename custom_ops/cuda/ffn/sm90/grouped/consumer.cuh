// A consumer warpgroup's two ends: the stages that it reads, and the buffers that it stores from.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/ffn/sm90/grouped/layout.cuh"

namespace moe::cuda::sm90::grouped {

// Weights and tokens that have arrived, and are the consumer's until it releases them.
struct Stage {
  const char* codes;
  const char* scales;
  const char* tokens;
  uint64_t* empty[2];

  __device__ __forceinline__ void release() const {
    for (uint64_t* barrier : empty) ptx::mbarrier_arrive(barrier);
  }
};

// What a consumer is to multiply and store.
class Assignment {
 protected:
  __device__ Assignment(const PhaseParameters& phase, const Tile& tile, int panel)
      : phase_(phase), gemm_(phase.gemm), tile_(tile), panel_(panel) {}

  const PhaseParameters& phase_;
  const Gemm& gemm_;
  const Tile& tile_;
  int panel_;
};

// Read anew, or the compiler works out all that depends on it early, and has no registers left.
__device__ __forceinline__ int fresh_lane_index() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < kWarp);
  return lane;
}

// Where a box of output goes: `row` counts from the tile's first.
struct BoxPlace {
  int column;
  int row;
};

template <class Store>
__device__ __forceinline__ void store_matrices(const uint32_t* from, char* row) {
  Store::copy(from[0], from[1], from[2], from[3], *reinterpret_cast<cute::uint128_t*>(row));
}

template <class Decoder>
class Consumer {
 public:
  __device__ Consumer(const SharedMemory<Decoder>& memory, int warp_of_block)
      : memory(memory),
        index(warp_of_block / kWarpgroupWarps),
        warp(warp_of_block % kWarpgroupWarps),
        weights_(memory.weight_pipeline(index)),
        tokens_(memory.token_pipeline()) {}

  const SharedMemory<Decoder>& memory;
  const int index, warp;

  // The warp that issues the TMA stores, and so has them in its bulk groups.
  __device__ bool leads() const { return warp == 0; }

  __device__ __forceinline__ Stage take_stage() {
    // Asked side by side, so that their latencies overlap.
    while (!(weights_.is_full() & tokens_.is_full())) continue;
    const Stage stage{memory.codes(index, weights_.stage()),
                      memory.scales(index, weights_.stage()),
                      memory.tokens(tokens_.stage()),
                      {weights_.empty(), tokens_.empty()}};
    weights_.advance();
    tokens_.advance();
    return stage;
  }

  // With FP8 tokens there is one ring, and a stage goes by its number.
  __device__ __forceinline__ int take_fp8_stage() {
    tokens_.wait_until_full();
    const int stage = tokens_.stage();
    tokens_.advance();
    return stage;
  }
  __device__ __forceinline__ void release_fp8_stage(int stage) const {
    ptx::mbarrier_arrive(&tokens_.barriers(stage).empty);
  }

  // For a tile in which it has no panel. One warp stands in for all, and not the leader, which may
  // be busy reporting.
  __device__ void skip_tokens(int stages) {
    for (int stage = 0; stage < stages; ++stage, tokens_.advance()) {
      if (warp != kWarpgroupWarps - 1) continue;
      tokens_.wait_until_full();
      ptx::mbarrier_arrive(tokens_.empty(), kWarpgroupWarps);
    }
    synchronize_warpgroup(index);
  }

  // Outputs leave through shared memory, so that TMA writes whole lines. This calls fill(buffer),
  // sends each box of the buffer to place_of(box), and returns while TMA is writing.
  template <class Fill, class PlaceOf>
  __device__ __forceinline__ void store(const PhaseParameters& phase, const Tile& tile, int boxes,
                                        Fill fill, PlaceOf place_of) {
    char* buffer = memory.output(index, next_buffer_);
    next_buffer_ = (next_buffer_ + 1u) % kOutputBuffers;
    if (leads()) cute::tma_store_wait<kOutputBuffers - 1>();
    synchronize_warpgroup(index);
    fill(buffer);
    ptx::fence_proxy_async(ptx::space_shared);
    synchronize_warpgroup(index);
    if (leads() && cute::elect_one_sync()) {
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const auto [column, row] = place_of(box);
        if (box >= boxes || row >= tile.rows || 2 * column >= int(phase.gemm.output.pitch)) break;
        const auto at = RowMap::box(2 * column, tile.first_row + row, tile.rows - row);
        cute::SM90_TMA_STORE_3D::copy(&phase.output.map, buffer + box * RowMap::kBoxBytes, at.byte,
                                      at.overhang, at.end_row);
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

 private:
  Pipeline weights_, tokens_;
  int next_buffer_ = 0;
};

}  // namespace moe::cuda::sm90::grouped
