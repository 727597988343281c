// The two ways to multiply: float32 values, or pairs of bfloat16. Both sum in float32.
#pragma once

#include "cpu/simd/vector.h"

namespace moe::cpu {
namespace {

struct FloatMath {
  using Scalar = float;
  using Operand = Floats;
  static constexpr int kDepth = 1;  // the products that one step adds to a lane

  // `count` inputs become Scalars. Zeros follow, up to a whole vector.
  template <class T>
  MOE_INLINE static void convert(const T* from, int64_t count, Scalar* to) {
    for_each_vector(count, [&](int64_t i, int lanes)
                               MOE_INLINE_LAMBDA { store(to + i, load(from + i, lanes)); });
  }

  // One step's inputs, in every lane.
  MOE_INLINE static Operand broadcast(const Scalar* from) { return splat(*from); }

  // One step's rows of a [K,N] matrix, a column to a lane.
  template <class T>
  MOE_INLINE static void load_columns(const T* row, int64_t, Operand (&columns)[kTileVectors]) {
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) columns[v] = load(row + v * kLanes);
  }

  // Consecutive values, where values_at(i) gives a vector of them from the i-th on.
  template <class ValuesAt>
  MOE_INLINE static Operand operand_of(ValuesAt values_at) {
    return values_at(0);
  }
};

#ifdef MOE_HAS_BFLOAT16_PAIRS

struct PairMath {
  using Scalar = BFloat16;
  using Operand = ShortPairs;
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

  MOE_INLINE static void load_columns(const BFloat16* row, int64_t stride,
                                      Operand (&columns)[kTileVectors]) {
    const ShortPairs zip = kLaneNumbers<ShortPairs> / 2 + kLaneNumbers<ShortPairs> % 2 * 2 * kLanes;
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; v += 2) {
      const auto even = read<Operand>(row + v * kLanes),
                 odd = read<Operand>(row + stride + v * kLanes);
      columns[v] = __builtin_shuffle(even, odd, zip);
      columns[v + 1] = __builtin_shuffle(even, odd, zip + kLanes);
    }
  }

  template <class ValuesAt>
  MOE_INLINE static Operand operand_of(ValuesAt values_at) {
    return to_pairs(values_at(0), values_at(kLanes));
  }
};

template <class T>
using MathFor = std::conditional_t<std::is_same_v<T, BFloat16>, PairMath, FloatMath>;

#else

template <class T>
using MathFor = FloatMath;

#endif

}  // namespace
}  // namespace moe::cpu
