// Products on mma.sync, which any GPU from sm_80 on has, and which is quickest for very few rows.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "cuda/ffn/formats.cuh"

namespace moe::cuda {

// sums += a 16x16 fragment of weights times 8 tokens.
template <class T>
__device__ __forceinline__ void mma(float* sums, const uint32_t (&weights)[4], const uint32_t* tokens) {
  using Mma = std::conditional_t<std::is_same_v<T, BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                 cute::SM80_16x8x16_F32F16F16F32_TN>;
  Mma::fma(sums[0], sums[1], sums[2], sums[3], weights[0], weights[1], weights[2], weights[3],
           tokens[0], tokens[1], sums[0], sums[1], sums[2], sums[3]);
}

// sums += a block of a panel times the first `rows`, of at most kMostRows, in a stage of tokens.
template <class T, int kMostRows, class Sums>
__device__ __forceinline__ void multiply_rows(const Fragments (&weights)[kStrips], const char* tokens, int rows, Sums& sums) {
#pragma unroll
  for (int group = 0; group < kMostRows / kRowStep; ++group) {
    if (group > 0 && group * kRowStep >= rows) break;
    uint32_t pairs[kMmaSteps / 2][4];
#pragma unroll
    for (int i = 0; i < kMmaSteps / 2; ++i) {
      load_matrices(tokens + swizzled(group * kRowStep + lane_index() % 8, 4 * i + lane_index() / 8), pairs[i]);
    }
#pragma unroll
    for (int i = 0; i < kMmaSteps * kStrips; ++i) {
      const int step = i / kStrips, strip = i % kStrips;
      mma<T>(sums[strip] + 4 * group, weights[strip][step], pairs[step / 2] + step % 2 * 2);
    }
  }
}

}  // namespace moe::cuda
