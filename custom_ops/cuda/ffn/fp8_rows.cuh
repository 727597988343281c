// Activations as FP8, by the usual rule: each 128 values are divided by their largest / 448.
#pragma once

#include <cuda_fp8.h>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

class Fp8Scale {
 public:
  // For a block that kLanes neighbouring lanes hold, from each one's largest magnitude. Called by
  // whole warps.
  template <int kLanes>
  static __device__ __forceinline__ Fp8Scale of_lanes(float largest) {
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
    Fp8Scale scale;
    scale.value_ = fmaxf(largest, 1e-30f) * (1 / kFloat8Max);
    scale.inverse_ = __fdividef(1.0f, scale.value_);
    return scale;
  }

  __device__ float value() const { return value_; }
  __device__ __forceinline__ uint16_t round(float first, float second) const {
    return __nv_fp8x2_e4m3(float2{first * inverse_, second * inverse_}).__x;
  }

 private:
  float value_, inverse_;
};

}  // namespace moe::cuda
