// How a producer warp fills one stage of a pipeline with strips of weights and their scales.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/ffn/sm90/pipeline.cuh"
#include "cuda/ffn/sm90/tensor_maps.cuh"

namespace moe::cuda::sm90 {

template <class Decoder, int kCount>
struct WeightLoader {
  static constexpr int kCodeBytes = kCount * Decoder::kStripBytes;
  static constexpr int kScaleBytes = kCount * Decoder::kScaleBytes;
  // Then each lane must follow load() with mark_full_after_copies().
  static constexpr bool kUsesCpAsync = !Decoder::kIsBox || kScaleBytes > 0;
  static_assert(kCodeBytes % 1024 == 0, "the swizzle needs stages on these boundaries");

  static CUtensorMap map(const Projection& weights, int experts) {
    if constexpr (Decoder::kIsBox) {
      return map_weights(weights.weight, experts, Decoder::matrix(weights), Decoder::kBoxRows,
                         Decoder::kBoxBytes, weights.layout == WeightLayout::kNK);
    } else {
      return {};
    }
  }

  // With TMA, this is one arrival at the stage's barrier.
  template <class StripAt>
  static __device__ __forceinline__ void load(const CUtensorMap& map, uint64_t cache_hint,
                                              const Pipeline& pipeline, char* codes, char* scales,
                                              StripAt strip_at) {
    if constexpr (Decoder::kIsBox) {
      if (cute::elect_one_sync()) {
        pipeline.mark_full_after_bytes(kCodeBytes);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const Strip strip = strip_at(i);
          const BoxOrigin origin = Decoder::origin(strip);
          cute::SM90_TMA_LOAD_3D::copy(&map, pipeline.full(), cache_hint,
                                       codes + i * Decoder::kStripBytes, origin.byte, origin.row,
                                       strip.expert);
        }
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kCount; ++i)
        Decoder::template copy_strip<kWarp>(codes + i * Decoder::kStripBytes, strip_at(i));
    }
    if (!Decoder::scales_weights(strip_at(0).weights)) return;
#pragma unroll
    for (int first = 0; first < kCount; first += kWarp / kScaleCopiers) {
      if (const int i = first + lane_index() / kScaleCopiers; i < kCount)
        Decoder::copy_scales(scales + i * Decoder::kScaleBytes, strip_at(i),
                             lane_index() % kScaleCopiers);
    }
  }
};

}  // namespace moe::cuda::sm90
