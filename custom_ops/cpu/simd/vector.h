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

// Or GCC loads the vector again for each use.
template <class Vector>
MOE_INLINE Vector in_register(Vector values) {
  asm("" : "+" MOE_VECTOR_REGISTER(values));
  return values;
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

template <class Vector>
MOE_INLINE Vector add(Vector a, Vector b) {
  return a + b;
}

// Gives every lane the combination of all lanes, or of the kCount in its part of the vector. Only
// lanes that are a multiple of kApart apart are combined.
template <int kCount = kLanes, int kApart = 1, class Vector, class Combine>
MOE_INLINE Vector across_lanes(Vector values, Combine combine) {
  MOE_UNROLL
  for (int distance = kApart; distance < kCount; distance *= 2) {
    values = combine(values, __builtin_shuffle(values, kLaneNumbers<Ints> ^ distance));
  }
  return values;
}

// Transposition

// Of each span of 128 bits, or of two runs if that is more, interleaves the low (0) or high (1)
// half's runs of kWidth lanes. The types make GCC choose one plain instruction for it.
template <int kWidth>
MOE_INLINE Words zip(Words a, Words b, int half) {
  using Longs = uint64_t __attribute__((vector_size(sizeof(Words))));
  using Vector = std::conditional_t<kWidth == 1, Words, Longs>;
  constexpr unsigned kSize = kWidth == 1 ? 1 : 2, kRun = kWidth / kSize,
                     kSpan = max(4, 2 * kWidth) / kSize;
  const Vector lane = kLaneNumbers<Vector>, run = lane % kSpan / kRun;
  const Vector source = lane / kSpan * kSpan + half * kSpan / 2 + run / 2 * kRun + lane % kRun;
  return Words(__builtin_shuffle(Vector(a), Vector(b), source + run % 2 * (kLanes / kSize)));
}

// Halves the number of terms in each span of both vectors, and interleaves what is left.
template <int kWidth, class Vector>
MOE_INLINE Vector fold(Vector a, Vector b) {
  return Vector(zip<kWidth>(Words(a), Words(b), 0)) + Vector(zip<kWidth>(Words(a), Words(b), 1));
}

// The rounds of a transposition whose elements are kSize lanes.
template <int kSize, int kWidth = 1, int kWords>
MOE_INLINE void zip_all(Words (&words)[kWords]) {
  if constexpr (kWidth < kWords) {
    MOE_UNROLL
    for (int w = 0; w < kWords; ++w) {
      if (w & kWidth) continue;
      const Words low = words[w], high = words[w + kWidth];
      words[w] = zip<kSize * kWidth>(low, high, 0);
      words[w + kWidth] = zip<kSize * kWidth>(low, high, 1);
    }
    zip_all<kSize, 2 * kWidth>(words);
  }
}

MOE_INLINE void transpose_spans(Words (&words)[kSpans]) { zip_all<kSpanLanes>(words); }

// Lane i of words[w] becomes the w-th 32-bit word of row i. Rows lie in sets of kSet, which are
// kSet * stride bytes apart, and within a set kGap bytes apart.
template <int kSet, int kGap, int kWords>
MOE_INLINE void load_transposed(const uint8_t* rows, int64_t stride, Words (&words)[kWords]) {
  MOE_UNROLL
  for (int i = 0; i < kWords; ++i) {
    const uint8_t* row = rows + i % kSet * kGap;
    static_assert(kWords == kLanes || kWords == kLanes / 2);
    if constexpr (kWords == kLanes) words[i] = read<Words>(row);
#if MOE_VECTOR_BYTES > 16
    if constexpr (kWords < kLanes) words[i] = load_halves(row, row + kWords * stride);
#endif
    if ((i + 1) % kSet) continue;
    rows += kSet * stride;
    // Or GCC computes every address first, and spills them to vector registers.
    asm("" : "+r"(rows), "+" MOE_VECTOR_REGISTER(words[i]));
  }
  zip_all<1>(words);
  MOE_UNROLL
  for (int w = 0; w < kWords; w += 4) {  // the first two rounds leave each middle pair swapped
    const Words second = words[w + 2];
    words[w + 2] = words[w + 1];
    words[w + 1] = second;
  }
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

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, BFloat16>  ? DType::kBFloat16
                           : std::is_same_v<T, Float16> ? DType::kFloat16
                                                        : DType::kFloat32;

// Calls body with a value of the type that an activation dtype stands for.
template <class Body>
MOE_INLINE void with_type(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Float16{});
  body(float{});
}

// Moved into a float16, an FP8 number's bits mean this much less, subnormals included.
constexpr float kFloat8Shrink = 256;

// From the float8_e4m3fn in each high byte.
template <class Vector>
MOE_INLINE Vector float8_in_float16(Vector values) {
  using Signed = decltype(values < 0);
  const Vector bits = Vector(Signed(values) >> 1) & 0xbf80;
  // Only the code for NaN carries into the top bit of the exponent when one is added to it.
  return bits | ((bits + 0x80) & 0x4000);
}

// Functions

// e^x for x <= 0, within 2 ulp down to 2^-126 and zero below that. NaN passes.
MOE_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kLowest = -87.3f, kRounder = 0x1.8p23f;
  const Floats bounded = max(x, splat(kLowest));
  // x = n ln 2 + r, with ln 2 in two parts so that the first GEMM is exact.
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
