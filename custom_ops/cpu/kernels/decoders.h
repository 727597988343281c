// One decoder for each quantised format. A decoder has:
//
//   kFormat, kBits     its format, and the size of a weight
//   kInterleaved       how many columns take turns in memory, kInterleavedRun inputs each
//   input_of()         the input that the i-th weight of a column's 32-bit word multiplies
//   operand<Math>()    the weights for input k, from 32-bit words that have a column in each lane
//   group_size()       how many inputs have one scale: a power of two, or K
//   load_scales()      the scales of some groups and columns, as float32
//   kZeroPoint         what Int16Math must take off the operands
//
// Operands are the stored numbers without their scales, and so are exact in every arithmetic.
// Zero points and ColumnScales are left to corrections.h.
#pragma once

#include "cpu/kernels/arithmetic.h"

namespace moe::cpu {
namespace {

using ScaleRow = float[kColumnUnit];

// For the formats that store a column's weights together, in the order of K.
template <int kWeightBits>
struct InOrder {
  static constexpr int kBits = kWeightBits;
  static constexpr int kInterleaved = 1;

  MOE_INLINE static int input_of(int word, int i) { return word * (32 / kBits) + i; }
};

// As paddle.nn.quant.weight_quantize writes them: unsigned, and in each eight 16-bit values, field
// i holds eight consecutive weights.
template <int kWeightBits>
struct Interleaved {
  static constexpr int kBits = kWeightBits;
  static constexpr int kFields = 16 / kBits;
  static constexpr int kInterleaved = kFields;

  MOE_INLINE static int input_of(int word, int i) {
    return word / 4 * 8 * kFields + i / 2 * 8 + word % 4 * 2 + i % 2;
  }
  MOE_INLINE static int word_of(int k) { return k / (8 * kFields) * 4 + k % 8 / 2; }
  MOE_INLINE static int field_of(int k) { return k / 8 % kFields; }
};

template <WeightFormat kIntegerFormat>
struct IntegerDecoder : Interleaved<describe(kIntegerFormat).bits> {
  static constexpr WeightFormat kFormat = kIntegerFormat;
  static constexpr int kBits = describe(kFormat).bits;
  static constexpr int kZeroPoint = 1 << (kBits - 1);

  template <class Math>
  MOE_INLINE static typename Math::Operand operand(const Words* words, int k) {
    constexpr uint16_t kMask = (1 << kBits) - 1;
    const Words word = words[IntegerDecoder::word_of(k)];
    const int shift = IntegerDecoder::field_of(k) * kBits;
    if constexpr (kIsInteger<Math>) {
      const ShortPairs fields = ShortPairs(word) >> shift;
      return Int16Pairs(shift + kBits < 16 ? fields & kMask : fields);
    } else {
      // The field goes into the mantissa of the power of two at which its lowest bit is worth 1.
      const float base = 1 << (23 - shift);
      return Math::operand_of(k, [&](int i) MOE_INLINE_LAMBDA {
        const Words field = word >> i % 2 * 16 & kMask << shift;
        return Floats(field | Words(splat(base))) - (base + kZeroPoint);
      });
    }
  }

  MOE_INLINE static int64_t group_size(const Projection& matrix) { return matrix.group_size; }

  static void load_scales(const Gemm& gemm, Interval groups, Interval columns, ScaleRow* scales) {
    const Projection& matrix = gemm.matrix;
    const int64_t row = gemm.expert * ceil_div(matrix.inputs, matrix.group_size) + groups.first;
    const int64_t stride = matrix.outputs;
    with_type(gemm.weights.dtype, [&](auto type) {
      const auto* from =
          static_cast<const decltype(type)*>(matrix.scale) + row * stride + columns.first;
      for (int group = 0; group < groups.count; ++group, from += stride) {
        // The next unit's, from its end: if it starts within a cache line, this unit reads that.
        for (int i = 0; i < kColumnUnit; i += kCacheLine / sizeof type) {
          __builtin_prefetch(from + 2 * kColumnUnit - 1 - i);
        }
        for (int i = 0; i < columns.count; i += kLanes) store(scales[group] + i, load(from + i));
      }
    });
  }
};

// float8_e4m3fn, with a scale for each square block, or with none but its ColumnScales.
struct Fp8Decoder : InOrder<8> {
  static constexpr WeightFormat kFormat = WeightFormat::kBlockFp8;

  template <class Math>
  MOE_INLINE static typename Math::Operand operand(const Words* words, int k) {
    const Words word = words[k / 4];
#ifdef MOE_HAS_FLOAT8_PAIRS
    const ShortPairs pairs = float8_pairs(word, k % 4 / 2 * 2);
    if constexpr (std::is_same_v<Math, BFloat16Math>) {
      return pairs;
    } else {
      return Floats(k % 2 ? Words(pairs) & 0xffff0000 : Words(pairs) << 16);
    }
#else
    return Math::operand_of(k, [&](int i) MOE_INLINE_LAMBDA {
      const ShortPairs in_high_byte = ShortPairs(word) << (i % 2 ? 0 : 8);
      return from_float16(half_of(Words(float8_in_float16(in_high_byte)), i % 4 / 2));
    });
#endif
  }

  MOE_INLINE static int64_t group_size(const Projection& matrix) {
    return matrix.scale ? kFloat8Block : matrix.inputs;
  }

  static void load_scales(const Gemm& gemm, Interval groups, Interval columns, ScaleRow* scales) {
    const Projection& matrix = gemm.matrix;
    if (!matrix.scale) {
      for (int i = 0; i < kColumnUnit; ++i) scales[0][i] = kFloat8Shrink;
      return;
    }
    const int64_t stride = ceil_div(matrix.inputs, kFloat8Block);
    const float* blocks = static_cast<const float*>(matrix.scale) + groups.first +
                          gemm.expert * ceil_div(matrix.outputs, kFloat8Block) * stride;
    // The columns lie in at most two blocks.
    const float* low = blocks + columns.first / kFloat8Block * stride;
    const float* high = blocks + (columns.first + columns.count - 1) / kFloat8Block * stride;
    const int in_low = kFloat8Block - columns.first % kFloat8Block;
    for (int group = 0; group < groups.count; ++group) {
      for (int i = 0; i < kColumnUnit; i += kLanes) {
        const Floats scale =
            kLaneNumbers<Ints> + i < in_low ? splat(low[group]) : splat(high[group]);
        store(scales[group] + i, scale * kFloat8Shrink);
      }
    }
  }
};

}  // namespace
}  // namespace moe::cpu
