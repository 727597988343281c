// Scalar rules that both devices must follow to the letter.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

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

MOE_INLINE float float_of_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

MOE_INLINE float widen_float16(uint16_t bits) {
  const uint32_t size = bits & 0x7fff;
  const float value = size < 0x400
                          ? size * 0x1p-24f
                          : float_of_bits((size << 13) + ((size < 0x7c00 ? 112 : 224) << 23));
  return bits >> 15 ? -value : value;
}

inline constexpr float kInt8Max = 127.0f;
inline constexpr float kFloat8Max = 448.0f;
inline constexpr int kFloat8Block = 128;
inline constexpr float kSumEpsilon = 1e-20f;

// NaN counts as -inf and +inf as the largest float. -0 becomes +0, so that the two tie.
MOE_INLINE float clean_score(float score) {
  return score != score ? -INFINITY : score > FLT_MAX ? FLT_MAX : score + 0.0f;
}

// Below this, sqrt(softplus(x)) is exp(x / 2), which underflows much later.
inline constexpr float kSoftplusIsExpBelow = -20.0f;

// log(1 + t) for t from 0 to 1, as 2 atanh(t / (2 + t)). V is a float or a vector.
template <class V>
MOE_INLINE V log_of_one_plus(V t) {
  const V s = t / (2.0f + t), square = s * s;
  V series = square * (2.0f / 13);
  for (int n = 11; n > 1; n -= 2) series = (series + 2.0f / n) * square;
  return s * (series + 2.0f);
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
