// Activations as FP8, with a float32 scale for each 128 values.
#pragma once

#include <cuda_fp8.h>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Eight neighbouring lanes hold a block of 128 values, two vectors each.
inline constexpr int kLanesPerFloat8Block = kFloat8Block / kVectorBytes;

template <class Combine>
__device__ __forceinline__ float across_float8_block(float value, Combine combine) {
#pragma unroll
  for (int step = 1; step < kLanesPerFloat8Block; step *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// Which of kCandidates scales, spread over an octave, rounds the block best. FP8's grid repeats
// every octave, so each is another draw of the rounding errors.
template <int kCandidates>
__device__ __forceinline__ float best_shrinkage(const float2 (&values)[8], float factor) {
  float best = 1.0f, least_error = INFINITY;
  __half2 scaled[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    scaled[i] = __floats2half2_rn(values[i].x * factor, values[i].y * factor);
#pragma unroll
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    const float shrinkage = 1.0f - 0.5f * candidate / kCandidates;
    __half2 squares = {};
#pragma unroll
    for (const __half2 pair : scaled) {
      const __half2 exact = __hmul2(pair, __float2half2_rn(shrinkage));
      const uint32_t three_bits = (bit_cast<uint32_t>(exact) + 0x00400040) & 0xff80ff80;
      const __half2 error = __hsub2(bit_cast<__half2>(three_bits), exact);
      squares = __hfma2(error, error, squares);
    }
    const float error =
        across_float8_block(float(squares.x + squares.y), [](float a, float b) { return a + b; }) *
        (1.0f / (shrinkage * shrinkage));
    if (error < least_error) least_error = error, best = shrinkage;
  }
  return best;
}

// Called by whole warps. Writes this lane's part of a block of row `row`, if it `exists`.
template <class T, int kCandidates>
__device__ __forceinline__ void store_as_float8(const uint4 (&vectors)[2], const Rows& to,
                                                int64_t row, int block, bool exists) {
  float2 values[8];
  float largest = 1e-30f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto pair = bit_cast<Vector<Pair<T>>>(vectors[i / 4]).at[i % 4];
    values[i] = {float(pair.x), float(pair.y)};
    largest = fmaxf(largest, fmaxf(fabsf(values[i].x), fabsf(values[i].y)));
  }
  float factor = __fdividef(
      kFloat8Max, across_float8_block(largest, [](float a, float b) { return fmaxf(a, b); }));
  if constexpr (kCandidates > 1) factor *= best_shrinkage<kCandidates>(values, factor);

  Vector<__nv_fp8x2_storage_t> bytes;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    bytes.at[i] = __nv_cvt_float2_to_fp8x2({values[i].x * factor, values[i].y * factor},
                                           __NV_SATFINITE, __NV_E4M3);
  }
  if (!exists) return;
  const int64_t index = row * to.float8_blocks() + block;
  const int part = lane_index() % kLanesPerFloat8Block;
  static_cast<uint4*>(to.data)[index * kLanesPerFloat8Block + part] = bit_cast<uint4>(bytes);
  if (part == 0) to.scales[index] = __fdividef(1.0f, factor);
}

}  // namespace moe::cuda
