// Fills one stage of a pipe with a panel's weights and their scales.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/hopper/pipe.cuh"
#include "cuda/hopper/tensor_maps.cuh"

namespace moe::cuda::hopper {

// kThreads call load(): one warp, or as many as there are if the strips must go by cp.async.
template <class Format, int kThreads>
struct PanelLoader {
  static constexpr int kCount = kBlocksPerStage<Format> * kStrips;
  static constexpr int kBytes = kCount * Format::kStripBytes;
  static constexpr int kScalesBytes = Format::kScaled ? kCount * kScaleBytes : 0;
  static constexpr bool kUsesCopies = !Format::kBoxed || Format::kScaled;
  static constexpr int kArrivals = Format::kBoxed + (kUsesCopies ? kThreads : 0);
  static_assert(kThreads == kWarp || !Format::kBoxed);
  static_assert(kBytes % 1024 == 0, "the swizzle needs stages on these boundaries");

  static CUtensorMap map(const Projection& weights, int experts) {
    if constexpr (Format::kBoxed) {
      return map_weights(weights.weight, experts, Format::matrix(weights), Format::kBoxRows,
                         Format::kBoxBytes);
    } else {
      return {};
    }
  }

  // strip_at(i) is strip i % 2 of the stage's block i / 2.
  template <class StripAt>
  static __device__ __forceinline__ void load(const CUtensorMap& map, uint64_t cache_hint,
                                              const Pipe& pipe, char* strips, char* scales,
                                              StripAt strip_at) {
    if constexpr (Format::kBoxed) {
      if (cute::elect_one_sync()) {
        pipe.mark_full_after_bytes(kBytes);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const Strip strip = strip_at(i);
          const BoxOrigin origin = Format::origin(strip.column, strip.block);
          cute::SM90_TMA_LOAD_3D::copy(&map, pipe.full(), cache_hint,
                                       strips + i * Format::kStripBytes, origin.byte, origin.row,
                                       strip.expert);
        }
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kCount; ++i) {
        Format::template copy_strip<kThreads>(strips + i * Format::kStripBytes, strip_at(i));
      }
    }
    if (Format::kScaled && strip_at(0).scaling != Scaling::kFinalSums) {
#pragma unroll
      for (int first = 0; first < kCount; first += kThreads / 8) {
        const int i = first + threadIdx.x % kThreads / 8;
        if (i < kCount) Format::copy_scales(scales + i * kScaleBytes, strip_at(i), threadIdx.x % 8);
      }
    }
    if constexpr (kUsesCopies) pipe.mark_full_after_copies();
    __syncwarp();
  }
};

}  // namespace moe::cuda::hopper
