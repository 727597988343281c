// Vector functions that are the same for every instruction set.
#pragma once

#include <type_traits>
#include <utility>

#include "core/tensor.h"
#include MOE_SIMD_HEADER

namespace moe::cpu {
namespace {

template <class T>
MOE_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;  // a NaN in `a` passes
}

template <class T>
MOE_INLINE constexpr T max(T a, T b) {
  return b > a ? b : a;
}

MOE_INLINE Floats splat(float value) { return value - Floats{}; }
MOE_INLINE Floats clip(Floats values, float limit) {
  return max(min(values, splat(limit)), splat(-limit));
}

// Lanes

template <class Vector, size_t... kLane>
MOE_INLINE constexpr Vector lane_numbers(std::index_sequence<kLane...>) {
  return Vector{kLane...};
}

template <class Vector>
constexpr Vector kLaneNumbers =
    lane_numbers<Vector>(std::make_index_sequence<sizeof(Vector) / sizeof(Vector{}[0])>{});

MOE_INLINE Floats even_lanes(Floats low, Floats high) {
  return __builtin_shuffle(low, high, kLaneNumbers<Ints> * 2);
}

MOE_INLINE Floats odd_lanes(Floats low, Floats high) {
  return __builtin_shuffle(low, high, kLaneNumbers<Ints> * 2 + 1);
}

// Gives every lane the combination of all lanes.
template <class Vector, class Combine>
MOE_INLINE Vector across_lanes(Vector values, Combine combine) {
  MOE_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    values = combine(values, __builtin_shuffle(values, kLaneNumbers<Ints> ^ distance));
  }
  return values;
}

// Loads and stores

MOE_INLINE Floats load(const float* from) { return read<Floats>(from); }
MOE_INLINE Floats load(const Float16* from) { return from_float16(read<Shorts>(from)); }
MOE_INLINE Floats load(const BFloat16* from) { return Floats(widen(read<Shorts>(from)) << 16); }

MOE_INLINE void store(float* to, Floats values) { write(to, values); }
MOE_INLINE void store(Float16* to, Floats values) { write(to, to_float16(values)); }
MOE_INLINE void store(BFloat16* to, Floats values) {
  const Words bits = Words(values), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, narrow(values == values ? nearest_even : 0x7fc0));
}

// The first `count` lanes, with zeros in the rest.
template <class T>
MOE_INLINE Floats load(const T* from, int count) {
  if (count == kLanes) return load(from);
  T padded[kLanes] = {};
  __builtin_memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
MOE_INLINE void store(T* to, Floats values, int count) {
  if (count == kLanes) return store(to, values);
  T padded[kLanes];
  store(padded, values);
  __builtin_memcpy(to, padded, count * sizeof(T));
}

// Calls body(index, lanes) for each vector of `count` values. Only the last pays for being short.
template <class Body>
MOE_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, static_cast<int>(count % kLanes));
}

// Calls body with a value of the type that an activation dtype stands for.
template <class Body>
MOE_INLINE void with_type(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Float16{});
  body(float{});
}

// Functions

// e^x for x <= 0, within 2 ulp down to 2^-126 and zero below that. NaN passes.
MOE_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kLowest = -87.3f, kRounder = 0x1.8p23f;
  const Floats bounded = max(x, splat(kLowest));
  // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
  const Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(kRounder));
  const Floats n = shifted - kRounder;
  const Floats r =
      multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), bounded));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Floats series = splat(1.0f / 5040);
  MOE_UNROLL
  for (float coefficient : kTaylor) series = multiply_add(series, r, splat(coefficient));
  return x < kLowest ? 0 : series * Floats((Words(shifted) + 127) << 23);
}

MOE_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(x < 0 ? x : -x);
  return (x < 0 ? small : 1) / (1 + small);
}

}  // namespace
}  // namespace moe::cpu
