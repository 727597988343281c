// The gated activations. Both pass NaN on.
#pragma once

#include "core/scalar.h"

namespace moe::cuda {

// x * sigmoid(z). tanh.approx would be quicker, but has no relative accuracy for negative z.
__device__ __forceinline__ float times_sigmoid(float x, float z) {
  float power, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z * -float(M_LOG2E)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0f + power));
  return x * reciprocal;
}

__device__ __forceinline__ float swiglu(float gate, float up) {
  return times_sigmoid(gate, gate) * up;
}

__device__ __forceinline__ float swiglu_oai(float gate, float up) {
  gate = gate > kSwigluOaiLimit ? kSwigluOaiLimit : gate;
  up = fabsf(up) > kSwigluOaiLimit ? copysignf(kSwigluOaiLimit, up) : up;
  return times_sigmoid(gate, kSwigluOaiSlope * gate) * (up + 1.0f);
}

}  // namespace moe::cuda
