// Activations as FP8, by the usual rule: each 128 values are divided by their largest / 448.
#pragma once

#include <cuda_fp8.h>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Eight neighbouring lanes hold a block of 128 values, two vectors each.
inline constexpr int kLanesPerFp8Block = kFloat8Block / kVectorBytes;

// A lane's part of a block.
class Fp8Piece {
 public:
  // Called by whole warps.
  template <class T>
  static __device__ __forceinline__ Fp8Piece round(const uint4 (&vectors)[2]) {
    const auto pair = [&](int i) { return bit_cast<Vector<Pair<T>>>(vectors[i / 4]).at[i % 4]; };
    Pair<T> largest = __habs2(pair(0));
#pragma unroll
    for (int i = 1; i < 8; ++i) largest = __hmax2(largest, __habs2(pair(i)));
#pragma unroll
    for (int step = 1; step < kLanesPerFp8Block; step *= 2)
      largest = __hmax2(largest, __shfl_xor_sync(kAllLanes, largest, step));

    Fp8Piece piece;
    piece.scale_ = fmaxf(__hmax(largest.x, largest.y), 1e-30f) * (1 / kFloat8Max);
    const float factor = __fdividef(1.0f, piece.scale_);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      piece.codes_.at[i] =
          __nv_fp8x2_e4m3(float2{float(pair(i).x) * factor, float(pair(i).y) * factor}).__x;
    return piece;
  }

  __device__ __forceinline__ void store(const Rows& to, int64_t row, int block) const {
    const int part = lane_index() % kLanesPerFp8Block;
    to.row<Codes>(row)[block * kLanesPerFp8Block + part] = codes_;
    if (part == 0) to.fp8_scales[row * to.fp8_blocks() + block] = scale_;
  }

 private:
  using Codes = Vector<__nv_fp8x2_storage_t>;

  Codes codes_;
  float scale_;
};

}  // namespace moe::cuda
