// Takes a Gemm to the kernel for its layout, format and arithmetic.
#pragma once

#include "cpu/kernels/corrections.h"
#include "cpu/kernels/fp4_decoder.h"
#include "cpu/kernels/gemm_dense_nk.h"
#include "cpu/kernels/gemm_kn.h"
#include "cpu/kernels/gemm_nk.h"

namespace moe::cpu {
namespace {

// GemmNk in the arithmetic that was chosen, and again in float32 for each row that int16 is too
// coarse for. That depends on the row alone, so its bits still depend on no other.
template <class T, class Decoder>
class CheckedGemmNk {
  using Math = MathFor<Decoder::kFormat, T>;
  using Chosen = GemmNk<Decoder, Math>;
  using Precise = GemmNk<Decoder, FloatMath>;
  static constexpr bool kRounds = kIsInteger<Math>;

 public:
  static size_t scratch_bytes(int64_t depth, int rows, size_t accumulator_bytes) {
    const size_t bytes = Chosen::scratch_bytes(depth, rows);
    if constexpr (kRounds)
      return max(bytes, Precise::scratch_bytes(depth, rows) + accumulator_bytes);
    return bytes;
  }

  static void multiply(const Gemm& gemm) {
    double votes[kMaxBlockRows];
    for (int row = 0; row < gemm.rows; ++row) votes[row] = 0;
    Chosen::template multiply<T>(gemm, votes);
    if constexpr (kRounds) repeat_coarse_rows(gemm, votes);
  }

 private:
  static void repeat_coarse_rows(const Gemm& gemm, double* votes) {
    int rows[kMaxBlockRows], count = 0;
    const void* inputs[kMaxBlockRows];
    for (int row = 0; row < gemm.rows; ++row) {
      if (votes[row] >= 0) continue;
      inputs[count] = gemm.inputs[row];
      rows[count++] = row;
    }
    if (count == 0) return;

    Gemm again = gemm;
    again.rows = count;
    again.inputs = inputs;
    again.batch_invariant = true;
    again.accumulators = static_cast<float*>(gemm.scratch) +
                         Precise::scratch_bytes(gemm.matrix.inputs, count) / sizeof(float);
    Precise::template multiply<T>(again, votes);
    for (int i = 0; i < count; ++i) {
      for (int half = 0; half < gemm.halves; ++half) {
        for (int column = 0; column < gemm.columns; column += kLanes) {
          store(gemm.accumulators_at(rows[i], half, column),
                load(again.accumulators_at(i, half, column)));
        }
      }
    }
  }
};

// Calls body with the format's decoder.
template <class T, class Body>
MOE_INLINE void with_decoder(WeightFormat format, Body body) {
  switch (format) {
    case WeightFormat::kDense:
      return;  // which needs none
    case WeightFormat::kInt8:
      return body(IntegerDecoder<WeightFormat::kInt8>{});
    case WeightFormat::kInt4:
      return body(IntegerDecoder<WeightFormat::kInt4>{});
    case WeightFormat::kMxfp4:
      return body(Fp4Decoder<WeightFormat::kMxfp4>{});
    case WeightFormat::kNvfp4:
      return body(Fp4Decoder<WeightFormat::kNvfp4>{});
    case WeightFormat::kFp8:
    case WeightFormat::kBlockFp8:
      return body(Fp8Decoder{});
  }
}

// Calls body with a value of the activations' type, and the kernel for this matrix.
template <class Body>
void with_gemm(const ExpertWeights& weights, const Projection& matrix, Body body) {
  with_type(weights.dtype, [&](auto type) {
    using T = decltype(type);
    switch (matrix.layout) {
      case WeightLayout::kKN:
        return body(type, GemmKn<T, MathFor<WeightFormat::kDense, T>>{});
      case WeightLayout::kNK:
        if (weights.format == WeightFormat::kDense)
          return body(type, GemmDenseNk<T, MathFor<WeightFormat::kDense, T>>{});
        return with_decoder<T>(weights.format, [&](auto decoder) {
          body(type, CheckedGemmNk<T, decltype(decoder)>{});
        });
    }
  });
}

size_t scratch_bytes(const ExpertWeights& weights, int rows, size_t accumulator_bytes) {
  size_t bytes = 0;
  for (const Projection* matrix : {&weights.up_gate, &weights.down}) {
    with_gemm(weights, *matrix, [&](auto, auto kernel) {
      bytes = max(bytes, kernel.scratch_bytes(matrix->inputs, rows, accumulator_bytes));
    });
  }
  return bytes;
}

template <class T>
void add_bias(const Gemm& gemm) {
  const T* bias = static_cast<const T*>(gemm.matrix.bias) + gemm.expert * gemm.matrix.outputs;
  for (int row = 0; row < gemm.rows; ++row) {
    for (int half = 0; half < gemm.halves; ++half) {
      const T* values = bias + gemm.column_of(half, 0);
      for_each_vector(gemm.columns, [&](int i, int lanes) MOE_INLINE_LAMBDA {
        float* accumulators = gemm.accumulators_at(row, half, i);
        store(accumulators, load(accumulators) + load(values + i, lanes));
      });
    }
  }
}

void multiply(const Gemm& gemm) {
  with_gemm(gemm.weights, gemm.matrix, [&](auto type, auto kernel) {
    kernel.multiply(gemm);
    if (gemm.matrix.zero_point) apply_zero_points<decltype(type)>(gemm);
    if (gemm.matrix.column_scales.data) apply_column_scales(gemm);
    if (gemm.matrix.bias) add_bias<decltype(type)>(gemm);
  });
}

}  // namespace
}  // namespace moe::cpu
