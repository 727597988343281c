// The decoder of MXFP4 and NVFP4. Its operands are twice the E2M1 numbers, which makes them
// integers.
#pragma once

#include "cpu/kernels/decoders.h"

namespace moe::cpu {
namespace {

template <WeightFormat kFp4Format>
struct Fp4Decoder : Interleaved<4> {
  static constexpr WeightFormat kFormat = kFp4Format;
  static constexpr int kGroupSize = describe(kFormat).least_group;
  static constexpr int kZeroPoint = 0;

  template <class Math>
  MOE_INLINE static typename Math::Operand operand(const Words* words, int k) {
    const ShortPairs codes = ShortPairs(words[word_of(k)]);
#ifdef MOE_HAS_INT16_PAIRS
    if constexpr (kIsInteger<Math>) {
      constexpr NibbleTable kTwice{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
      return look_up(codes, field_of(k), kTwice);
    } else
#endif
    {
      // Moved into a float16, the bits mean 2^-14 times as much, the subnormal included.
      const ShortPairs bits = ShortPairs(Int16Pairs(codes << (12 - 4 * field_of(k))) >> 3) & 0x8e00;
      return Math::operand_of(k, [&](int i) MOE_INLINE_LAMBDA {
        return from_float16(half_of(Words(bits), i % 2)) * 0x1p15f;
      });
    }
  }

  MOE_INLINE static int64_t group_size(const Projection&) { return kGroupSize; }

  static void load_scales(const Gemm& gemm, Interval groups, Interval columns, ScaleRow* scales) {
    const Projection& matrix = gemm.matrix;
    const int64_t row = gemm.expert * (matrix.inputs / kGroupSize) + groups.first;
    const int64_t stride = matrix.outputs;
    const uint8_t* from = static_cast<const uint8_t*>(matrix.scale) + row * stride + columns.first;
    for (int group = 0; group < groups.count; ++group, from += stride) {
      __builtin_prefetch(from + 2 * kColumnUnit - 1);
      for (int i = 0; i < columns.count; i += kLanes) {
        store(scales[group] + i, half_of_scale(widen(read<Bytes>(from + i))));
      }
    }
  }

 private:
  MOE_INLINE static Floats half_of_scale(Shorts codes) {
    if constexpr (kFormat == WeightFormat::kMxfp4) {
      return Floats(widen(codes) << 23) * 0.5f;  // 2^-127 becomes zero
    } else {
      return from_float16(float8_in_float16(codes << 8)) * (kFloat8Shrink / 2);
    }
  }
};

}  // namespace
}  // namespace moe::cpu
