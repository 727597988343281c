// The quantised formats. Each says where a column's weights lie and turns them into operands.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/arithmetic.h"

namespace moe::cpu {
namespace {

// Every format stores a column's weights together in runs of this many.
constexpr int kRun = 64;

// As paddle.nn.quant.weight_quantize writes them. Neighbouring columns take turns, a run each, to
// fill 128 bytes. Within a run, field i of each eight 16-bit words holds eight consecutive weights.
template <int kFieldBits>
struct Integers {
  static constexpr int kBits = kFieldBits;
  static constexpr int kRunStride = 128;
  static constexpr int kFields = 16 / kBits;
  static constexpr int kZero = 1 << (kBits - 1);

  MOE_INLINE static int64_t column_offset(int64_t column, int64_t inputs) {
    const int64_t turn = column % kFields;
    return ((column - turn) * inputs + turn * kRun) * kBits / 8;
  }

  MOE_INLINE static int64_t group_size(const Projection& matrix) { return matrix.group_size; }

  // The scales of one group for `count` columns from `first` on, up to a whole vector.
  static void load_scales(const Product& product, int64_t group, int64_t first, int count,
                          float* scales) {
    const Projection& matrix = product.matrix;
    const int64_t groups = ceil_div(matrix.inputs, matrix.group_size);
    with_type(product.weights.dtype, [&](auto type) {
      const auto* from = static_cast<const decltype(type)*>(matrix.scale) +
                         (product.expert * groups + group) * matrix.outputs + first;
      __builtin_prefetch(from + count);
      FloatMath::convert(from, count, scales);
    });
  }

  // A vector of a run's weights, from the k-th on.
  MOE_INLINE static Floats values(const uint8_t* run, int k, Floats scale) {
    const Words shifts = (kLaneNumbers<Words> + k) / 8 % kFields * kBits;
    const Words fields = cycle_shorts(run + k / (8 * kFields) * 16, k) >> shifts & (2 * kZero - 1);
    return multiply_add(__builtin_convertvector(Ints(fields), Floats), scale,
                        scale * float{-kZero});
  }
};

// float8_e4m3fn, [N,K], with a scale for each square block.
struct Float8Blocks {
  static constexpr int kBits = 8;
  static constexpr int kRunStride = kRun;

  MOE_INLINE static int64_t column_offset(int64_t column, int64_t inputs) {
    return column * inputs;
  }

  MOE_INLINE static int64_t group_size(const Projection&) { return kFloat8Block; }

  static void load_scales(const Product& product, int64_t group, int64_t first, int count,
                          float* scales) {
    const Projection& matrix = product.matrix;
    const int64_t groups = ceil_div(matrix.inputs, kFloat8Block);
    const float* from = static_cast<const float*>(matrix.scale) +
                        product.expert * ceil_div(matrix.outputs, kFloat8Block) * groups + group;
    for (int i = 0; i < count; ++i) scales[i] = from[(first + i) / kFloat8Block * groups];
  }

  // Moved into a float16, the bits mean 1/256 of their value, subnormals included. Only the code
  // for NaN carries into the top bit of the exponent when one is added to it.
  MOE_INLINE static Floats values(const uint8_t* run, int k, Floats scale) {
    const Shorts bits = widen(read<Bytes>(run + k)) << 7;
    const Shorts signed_bits = bits + (bits & 0x4000), nan = (signed_bits + 0x80) & 0x4000;
    return from_float16(signed_bits | nan) * (scale * 256);
  }
};

// Makes operands from the weights that share one scale.
template <class Math, class Format>
class Dequantiser {
 public:
  MOE_INLINE void set_scale(float scale) { scale_ = splat(scale); }

  MOE_INLINE typename Math::Operand operand(const uint8_t* run, int k) const {
    return Math::operand_of(
        [&](int offset) MOE_INLINE_LAMBDA { return Format::values(run, k + offset, scale_); });
  }

 private:
  Floats scale_;
};

#ifdef MOE_HAS_NIBBLE_LOOKUP
// Scales the 16 possible values once, and looks each weight up among them.
template <>
class Dequantiser<PairMath, Integers<4>> {
 public:
  MOE_INLINE void set_scale(float scale) {
    const Floats values = (kLaneNumbers<Floats> - float{Integers<4>::kZero}) * scale;
    table_ = to_pairs(values, values);
  }

  MOE_INLINE ShortPairs operand(const uint8_t* run, int k) const {
    return look_up_nibbles(run + k / 2, table_);
  }

 private:
  ShortPairs table_;
};
#endif

}  // namespace
}  // namespace moe::cpu
