// mma.sync, which any GPU from sm_80 on has, and which is quickest for very few rows.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "cuda/elements.cuh"

namespace moe::cuda {

// accumulators[0..3] += a (16x16) times b (16x8).
template <class T>
__device__ __forceinline__ void mma(float* accumulators, const uint32_t (&a)[4],
                                    const uint32_t* b) {
  using Mma = std::conditional_t<std::is_same_v<T, BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                 cute::SM80_16x8x16_F32F16F16F32_TN>;
  float* c = accumulators;
  Mma::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]);
}

}  // namespace moe::cuda
