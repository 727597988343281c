// Activations as FP8, with a float32 scale for each 128 values.
//
// A block may be followed by a residual: its rounding errors, as FP8 in the same scale. The tensor
// cores multiply both by the same weights, which makes the block as exact as bfloat16.
#pragma once

#include <cuda_fp8.h>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Eight neighbouring lanes hold a block of 128 values, two vectors each.
inline constexpr int kLanesPerFloat8Block = kFloat8Block / kVectorBytes;

// A block's largest value is scaled to this, or by a search to one of the six FP8 numbers above it.
inline constexpr float kLargestScaled = 256.0f;

template <class Value, class Combine>
__device__ __forceinline__ Value across_float8_block(Value value, Combine combine) {
#pragma unroll
  for (int step = 1; step < kLanesPerFloat8Block; step *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// Each growth keeps the largest value exact, and is another draw of the others' rounding errors.
__device__ __forceinline__ float best_growth(const __half2 (&scaled)[8]) {
  const auto squared_error = [&](float growth) {
    __half2 squares = {};
#pragma unroll
    for (const __half2 pair : scaled) {
      const __half2 exact = growth == 1.0f ? pair : __hmul2(pair, __float2half2_rn(growth));
      const uint32_t three_bits = (bit_cast<uint32_t>(exact) + 0x00400040) & 0xff80ff80;
      const __half2 error = __hsub2(bit_cast<__half2>(three_bits), exact);
      squares = __hfma2(error, error, squares);
    }
    return (squares.x + squares.y) * __half(1.0f / (growth * growth));
  };
  // Two to a shuffle. The last pair is the last growth twice.
  constexpr float kStep = 1.0f / 8, kLast = kFloat8Max / kLargestScaled;
  float best = 1.0f;
  __half least = CUDART_INF_FP16;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float growths[] = {1 + 2 * i * kStep, fminf(1 + (2 * i + 1) * kStep, kLast)};
    const __half2 errors =
        across_float8_block(__half2(squared_error(growths[0]), squared_error(growths[1])),
                            [](__half2 a, __half2 b) { return a + b; });
    if (errors.x < least) least = errors.x, best = growths[0];
    if (errors.y < least) least = errors.y, best = growths[1];
  }
  return best;
}

// A lane's part of a block.
class Float8Piece {
 public:
  // Called by whole warps.
  template <class T>
  static __device__ __forceinline__ Float8Piece round(const uint4 (&vectors)[2], bool search) {
    const auto pair = [&](int i) { return bit_cast<Vector<Pair<T>>>(vectors[i / 4]).at[i % 4]; };
    Pair<T> largest = __habs2(pair(0));
#pragma unroll
    for (int i = 1; i < 8; ++i) largest = __hmax2(largest, __habs2(pair(i)));
    largest = across_float8_block(largest, [](auto a, auto b) { return __hmax2(a, b); });
    float factor = __fdividef(kLargestScaled, fmaxf(__hmax(largest.x, largest.y), 1e-30f));

    __half2 scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scaled[i] = __floats2half2_rn(float(pair(i).x) * factor, float(pair(i).y) * factor);
    if (search) {
      const float growth = best_growth(scaled);
      for (__half2& value : scaled) value *= __float2half2_rn(growth);
      factor *= growth;
    }

    Float8Piece piece;
    piece.scale_ = __fdividef(1.0f, factor);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const __nv_fp8x2_e4m3 value(scaled[i]), residual(scaled[i] - __half2(value));
      piece.terms_[0].at[i] = value.__x, piece.terms_[1].at[i] = residual.__x;
    }
    return piece;
  }

  __device__ __forceinline__ void store(const Rows& to, int64_t row, int block) const {
    const int64_t first = row * to.float8_blocks() + block + min(block, to.residuals);
    const int part = lane_index() % kLanesPerFloat8Block;
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      if (term == 1 && block >= to.residuals) break;
      static_cast<Term*>(to.data)[(first + term) * kLanesPerFloat8Block + part] = terms_[term];
      if (part == 0) to.scales[first + term] = scale_;
    }
  }

 private:
  using Term = Vector<__nv_fp8x2_storage_t>;

  Term terms_[2];
  float scale_;
};

}  // namespace moe::cuda
