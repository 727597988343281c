// The parts of a format that need no place in a GEMM's loops, and are applied to its accumulators.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace moe::cpu {
namespace {

// Subtracts, for each group, zero point * scale * the sum of the group's inputs.
template <class T>
void apply_zero_points(const Gemm gemm) {
  constexpr int kGroups = 4;  // for each pass over the accumulators
  const Projection& matrix = gemm.matrix;
  const int64_t depth = matrix.inputs, size = matrix.group_size, stride = matrix.outputs;
  const int64_t groups = ceil_div(depth, size);

  for (int64_t first = 0; first < groups; first += kGroups) {
    float sums[kMaxBlockRows][kGroups];  // past the last group, zero
    for (int row = 0; row < gemm.rows; ++row) {
      const T* inputs = static_cast<const T*>(gemm.inputs[row]);
      for (int g = 0; g < kGroups; ++g) {
        Floats sum{};
        const int64_t start = (first + g) * size, end = min(start + size, depth);
        for (int64_t k = start; k < end; k += kLanes) sum -= load(inputs + k);
        sums[row][g] = across_lanes(sum, add<Floats>)[0];
      }
    }
    for (int half = 0; half < gemm.halves; ++half) {
      for (int column = 0; column < gemm.columns; column += kLanes) {
        Floats offsets[kGroups];
        MOE_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          const int64_t at = (gemm.expert * groups + min(first + g, groups - 1)) * stride +
                             gemm.column_of(half, column);
          __builtin_prefetch(matrix.zero_point + at + kGroups * stride);
          const Ints points = Ints(widen(widen(read<Bytes>(matrix.zero_point + at))) << 24) >> 24;
          offsets[g] = __builtin_convertvector(points, Floats) *
                       load(static_cast<const T*>(matrix.scale) + at);
        }
        float* accumulators = gemm.accumulators_at(0, half, column);
        for (int row = 0; row < gemm.rows; ++row, accumulators += kColumnUnit) {
          Floats total = load(accumulators);
          MOE_UNROLL
          for (int g = 0; g < kGroups; ++g) {
            total = multiply_add(offsets[g], splat(sums[row][g]), total);
          }
          store(accumulators, total);
        }
      }
    }
  }
}

void apply_column_scales(const Gemm& gemm) {
  const ColumnScales& scales = gemm.matrix.column_scales;
  for (int half = 0; half < gemm.halves; ++half) {
    // A scale for each half comes only with a Gemm of two halves.
    const float* first = scales.of(gemm.expert, gemm.column_of(half, 0));
    for_each_vector(gemm.columns, [&](int i, int lanes) MOE_INLINE_LAMBDA {
      const Floats scale = scales.columns_each == 1 ? load(first + i, lanes) : splat(*first);
      for (int row = 0; row < gemm.rows; ++row) {
        float* accumulators = gemm.accumulators_at(row, half, i);
        store(accumulators, load(accumulators) * scale);
      }
    });
  }
}

}  // namespace
}  // namespace moe::cpu
