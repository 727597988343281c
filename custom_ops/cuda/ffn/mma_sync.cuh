// Products on mma.sync, which any GPU from sm_80 on has, and which is quickest for very few rows.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "cuda/ffn/formats.cuh"

namespace moe::cuda {

// sums += a 16x16 fragment of weights times 8 tokens.
template <class T>
__device__ __forceinline__ void mma(float* sums, const uint32_t (&weights)[4],
                                    const uint32_t* tokens) {
  using Mma = std::conditional_t<std::is_same_v<T, BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                 cute::SM80_16x8x16_F32F16F16F32_TN>;
  Mma::fma(sums[0], sums[1], sums[2], sums[3], weights[0], weights[1], weights[2], weights[3],
           tokens[0], tokens[1], sums[0], sums[1], sums[2], sums[3]);
}

}  // namespace moe::cuda
