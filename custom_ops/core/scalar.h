// Scalar rules that both devices must follow to the letter.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define MOE_INLINE __host__ __device__ __forceinline__
#define MOE_KERNEL_INLINE __device__ __forceinline__
#else
#define MOE_INLINE inline __attribute__((always_inline))
#define MOE_KERNEL_INLINE MOE_INLINE
#endif

namespace moe {

template <class A, class B>
MOE_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
MOE_INLINE constexpr auto round_up(A a, B multiple) {
  return ceil_div(a, multiple) * multiple;
}

inline constexpr float kInt8Max = 127.0f;
inline constexpr float kFloat8Max = 448.0f;
inline constexpr int kFloat8Block = 128;
inline constexpr float kSumEpsilon = 1e-20f;

// NaN counts as -inf and +inf as the largest float. -0 becomes +0, so that the two tie.
MOE_INLINE float clean_score(float score) {
  return score != score ? -INFINITY : score > FLT_MAX ? FLT_MAX : score + 0.0f;
}

// Chosen scores are summed in units of 64, so that 64 of the largest floats do not overflow.
inline constexpr float kScoreSumUnit = 1.0f / 64;

// The weight of a chosen score, always finite. `score_sum` adds up score * kScoreSumUnit.
MOE_INLINE float routing_weight(float score, float score_sum, bool renormalize, float scale) {
  if (renormalize) score = score * kScoreSumUnit / (score_sum + kSumEpsilon * kScoreSumUnit);
  const float weight = score * scale;
  return weight != weight    ? 0.0f
         : weight > FLT_MAX  ? FLT_MAX
         : weight < -FLT_MAX ? -FLT_MAX
                             : weight;
}

}  // namespace moe
