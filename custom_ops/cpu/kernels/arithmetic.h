// One record for each Arithmetic: how inputs are packed, and what a step multiplies.
#pragma once

#include "cpu/choice.h"
#include "cpu/simd/vector.h"

namespace moe::cpu {
namespace {

constexpr Isa kIsa{
    kLanes,
    kMicroRows * kMicroVectors,
#ifdef MOE_HAS_BFLOAT16_PAIRS
    true,
#else
    false,
#endif
#ifdef MOE_HAS_INT16_PAIRS
    true,
#else
    false,
#endif
};

struct FloatMath {
  static constexpr Arithmetic kArithmetic = Arithmetic::kFloat32;
  using Scalar = float;
  using Operand = Floats;
  using Accumulator = Floats;
  static constexpr int kDepth = 1;  // the products that one step adds to a lane

  // `count` inputs become Scalars. Zeros follow, up to a whole vector.
  template <class T>
  MOE_INLINE static void convert(const T* from, int64_t count, Scalar* to) {
    for_each_vector(count, [&](int64_t i, int lanes)
                               MOE_INLINE_LAMBDA { store(to + i, load(from + i, lanes)); });
  }

  // One step's inputs, in every lane.
  MOE_INLINE static Operand broadcast(const Scalar* from) { return splat(*from); }

  // As many consecutive values as an operand has.
  template <class T>
  MOE_INLINE static Operand load_operand(const T* from) {
    return load(from);
  }

  // One span's worth of values, in every span.
  MOE_INLINE static Operand repeat_span(const float* from) { return load_span(from); }
  MOE_INLINE static Operand repeat_span(const Float16* from) {
    using Quads = uint64_t __attribute__((vector_size(sizeof(Shorts))));
    return from_float16(Shorts(Quads{} + read<uint64_t>(from)));
  }
  MOE_INLINE static Operand repeat_span(const BFloat16* from) {
    using Quads = uint64_t __attribute__((vector_size(sizeof(Words))));
    const ShortPairs lane = kLaneNumbers<ShortPairs>;
    return Floats(__builtin_shuffle(ShortPairs{}, ShortPairs(Quads{} + read<uint64_t>(from)),
                                    lane / 8 * 8 + lane % 8 / 2 + lane % 2 * 2 * kLanes));
  }

  // One step's rows of a [K,N] matrix, a column to a lane.
  template <class T>
  MOE_INLINE static void load_columns(const T* row, int64_t, Operand (&columns)[kMicroVectors]) {
    MOE_UNROLL
    for (int v = 0; v < kMicroVectors; ++v) columns[v] = load(row + v * kLanes);
  }

  // The operand for input k, where weights_at(k) gives that input's weights.
  template <class WeightsAt>
  MOE_INLINE static Operand operand_of(int k, WeightsAt weights_at) {
    return weights_at(k);
  }
};

struct BFloat16Math {
  static constexpr Arithmetic kArithmetic = Arithmetic::kBFloat16;
  using Scalar = BFloat16;
  using Operand = ShortPairs;
  using Accumulator = Floats;
  static constexpr int kDepth = 2;

  MOE_INLINE static void convert(const BFloat16* from, int64_t count, Scalar* to) {
    int64_t i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) write(to + i, read<Operand>(from + i));
    if (i == count) return;
    write(to + i, Operand{});
    __builtin_memcpy(to + i, from + i, (count - i) * sizeof(Scalar));
  }

  MOE_INLINE static Operand broadcast(const Scalar* from) {
    return Operand(Words{} + read<uint32_t>(from));
  }

  MOE_INLINE static Operand load_operand(const BFloat16* from) { return read<Operand>(from); }

  MOE_INLINE static Operand repeat_span(const BFloat16* from) { return Operand(load_span(from)); }

  MOE_INLINE static void load_columns(const BFloat16* row, int64_t stride,
                                      Operand (&columns)[kMicroVectors]) {
    const ShortPairs zip = kLaneNumbers<ShortPairs> / 2 + kLaneNumbers<ShortPairs> % 2 * 2 * kLanes;
    MOE_UNROLL
    for (int v = 0; v < kMicroVectors; v += 2) {
      const auto even = read<Operand>(row + v * kLanes),
                 odd = read<Operand>(row + stride + v * kLanes);
      columns[v] = __builtin_shuffle(even, odd, zip);
      columns[v + 1] = __builtin_shuffle(even, odd, zip + kLanes);
    }
  }

  // The weights must be exact in bfloat16.
  template <class WeightsAt>
  MOE_INLINE static Operand operand_of(int k, WeightsAt weights_at) {
    return Operand(Words(weights_at(k)) >> 16 | Words(weights_at(k + 1)));
  }
};

// Inputs are rounded to int16 in groups, each with a power-of-two scale. That is exact for the
// bfloat16 values within 1/128 of their group's largest.
struct Int16Math {
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt16;
  using Scalar = int16_t;
  using Operand = Int16Pairs;
  using Accumulator = Ints;
  static constexpr int kDepth = 2;
  static constexpr int kMaxGroupSize = 128;  // so that a sum of 8-bit weights fits 32 bits

  struct Group {
    float scale;
    int32_t offset;  // what takes the weights' zero point off a sum
  };

  MOE_INLINE static Operand broadcast(const Scalar* from) {
    return Operand(Words{} + read<uint32_t>(from));
  }

  // Quantises a group of whole vectors, and returns a vote on whether that was precise enough.
  //
  // An outlier leaves few bits to the rest of its group, which matters if the weights ignore it. So
  // the vote is negative if under a quarter of the nonzero values keep 8 bits, and it counts as
  // much as the group's rounding errors do. It is NaN if a value is not finite.
  template <class T>
  MOE_INLINE static double quantize(const T* from, int count, int zero_point, Scalar* to,
                                    Group& group) {
    constexpr int kInfinite = 255, kLeastExponent = 40;  // so that the scale is far from underflow
    Ints largest = Ints{} + (kLeastExponent << 23);
    for (int i = 0; i < count; i += kLanes)
      largest = max(largest, Ints(load(from + i)) & INT32_MAX);
    const Ints exponent = across_lanes(largest, max<Ints>) >> 23;
    const Floats scale = Floats((exponent - 14) << 23), inverse = Floats((268 - exponent) << 23);

    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Ints sum{}, votes{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats values = load(from + i);
      const Words bits = Words(multiply_add(values, inverse, splat(kRounder)));
      const Ints rounded = Ints(bits << 16) >> 16;
      write(to + i, narrow(bits & 0xffff));
      sum += rounded;
      votes += max(rounded, -rounded) >= 128 ? 3 : values != 0 ? -1 : Ints{};
    }
    group = {scale[0], -zero_point * across_lanes(sum, add<Ints>)[0]};
    if (exponent[0] == kInfinite) return NAN;
    return double{group.scale} * group.scale * across_lanes(votes, add<Ints>)[0];
  }
};

template <class Math>
constexpr bool kIsInteger = Math::kArithmetic == Arithmetic::kInt16;

template <Arithmetic kArithmetic>
constexpr auto math_for() {
  if constexpr (kArithmetic == Arithmetic::kFloat32) return FloatMath{};
  if constexpr (kArithmetic == Arithmetic::kBFloat16) return BFloat16Math{};
  if constexpr (kArithmetic == Arithmetic::kInt16) return Int16Math{};
}

template <WeightFormat kFormat, class T>
using MathFor = decltype(math_for<choose_arithmetic(kIsa, kFormat, kDTypeOf<T>)>());

}  // namespace
}  // namespace moe::cpu
