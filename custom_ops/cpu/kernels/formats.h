// The quantised formats. Each says where a column's weights lie and turns them into operands.
// Those are unscaled, and so exact even in bfloat16.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/arithmetic.h"

namespace moe::cpu {
namespace {

// Every format stores a column's weights together in runs of this many.
constexpr int kRun = 64;

// Unquantised, [N,K].
template <class T>
struct Dense {
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr int kRunStride = kRun * sizeof(T);
  static constexpr bool kHasShortRuns = true;

  MOE_INLINE static int64_t column_offset(int64_t column, int64_t inputs) {
    return column * inputs * sizeof(T);
  }

  MOE_INLINE static int64_t group_size(const Projection& matrix) { return matrix.inputs; }

  static void load_scales(const Product&, int64_t, int count, float* scales) {
    for (int i = 0; i < count; ++i) scales[i] = 1;
  }

  template <class Math>
  MOE_INLINE static typename Math::Operand operand(const uint8_t* run, int k) {
    if constexpr (Math::kDepth == 2) {
      return read<typename Math::Operand>(run + k * sizeof(T));
    } else {
      return load(reinterpret_cast<const T*>(run) + k);
    }
  }
};

// As paddle.nn.quant.weight_quantize writes them. Neighbouring columns take turns, a run each, to
// fill 128 bytes. Within a run, field i of each eight 16-bit words holds eight consecutive weights.
template <int kFieldBits>
struct Integers {
  static constexpr int kBits = kFieldBits;
  static constexpr int kRunStride = 128;
  static constexpr bool kHasShortRuns = false;
  static constexpr int kFields = 16 / kBits;
  static constexpr int kZero = 1 << (kBits - 1);

  MOE_INLINE static int64_t column_offset(int64_t column, int64_t inputs) {
    const int64_t turn = column % kFields;
    return ((column - turn) * inputs + turn * kRun) * kBits / 8;
  }

  MOE_INLINE static int64_t group_size(const Projection& matrix) { return matrix.group_size; }

  // Fills a row of kColumnUnit scales for each group, for `count` columns from `first` on.
  static void load_scales(const Product& product, int64_t first, int count, float* scales) {
    const Projection& matrix = product.matrix;
    const int64_t groups = ceil_div(matrix.inputs, matrix.group_size);
    with_type(product.weights.dtype, [&](auto type) {
      const auto* row = static_cast<const decltype(type)*>(matrix.scale) +
                        product.expert * groups * matrix.outputs + first;
      for (int64_t group = 0; group < groups; ++group, row += matrix.outputs) {
        for (int i = 0; i < count; i += kCacheLine / sizeof type)
          __builtin_prefetch(row + count + i);
        FloatMath::convert(row, count, scales + group * kColumnUnit);
      }
    });
  }

  // A run's weights from the k-th on.
  template <class Math>
  MOE_INLINE static typename Math::Operand operand(const uint8_t* run, int k) {
    const auto words_of = [=](int at) MOE_INLINE_LAMBDA { return run + at / (8 * kFields) * 16; };
#ifdef MOE_HAS_FIELD_SHUFFLES
    if constexpr (kBits == 8) {
      return Math::operand_of([&](int i)
                                  MOE_INLINE_LAMBDA { return centred_bytes(words_of(k + i)); });
    } else if constexpr (Math::kDepth == 2) {
      return centred_nibbles(words_of(k));
    }
#endif
    return Math::operand_of([&](int i) MOE_INLINE_LAMBDA {
      const Words shifts = (kLaneNumbers<Words> + k + i) / 8 % kFields * kBits;
      const Words fields = cycle_shorts(words_of(k + i), k + i) >> shifts & (2 * kZero - 1);
      return __builtin_convertvector(Ints(fields) - kZero, Floats);
    });
  }
};

// float8_e4m3fn, [N,K], with a scale for each square block.
struct Float8Blocks {
  static constexpr int kBits = 8;
  static constexpr int kRunStride = kRun;
  static constexpr bool kHasShortRuns = true;  // K is free, so a column may end within a run
  // Moved into a float16, the bits mean this much less, subnormals included.
  static constexpr float kShrink = 256;

  MOE_INLINE static int64_t column_offset(int64_t column, int64_t inputs) {
    return column * inputs;
  }

  MOE_INLINE static int64_t group_size(const Projection&) { return kFloat8Block; }

  static void load_scales(const Product& product, int64_t first, int count, float* scales) {
    const Projection& matrix = product.matrix;
    const int64_t groups = ceil_div(matrix.inputs, kFloat8Block);
    const float* blocks = static_cast<const float*>(matrix.scale) +
                          product.expert * ceil_div(matrix.outputs, kFloat8Block) * groups;
    for (int i = 0; i < count; ++i) {
      const float* column = blocks + (first + i) / kFloat8Block * groups;
      for (int64_t group = 0; group < groups; ++group)
        scales[group * kColumnUnit + i] = column[group] * kShrink;
    }
  }

  template <class Math>
  MOE_INLINE static typename Math::Operand operand(const uint8_t* run, int k) {
#ifdef MOE_HAS_FIELD_SHUFFLES
    if constexpr (Math::kDepth == 2) return shrunk_float8(run + k);
#endif
    return Math::operand_of([&](int i) MOE_INLINE_LAMBDA {
      const Shorts bits = widen(read<Bytes>(run + k + i)) << 7, with_sign = bits + (bits & 0x4000);
      // Only the code for NaN carries into the top bit of the exponent when one is added to it.
      return from_float16(with_sign | ((with_sign + 0x80) & 0x4000));
    });
  }
};

}  // namespace
}  // namespace moe::cpu
