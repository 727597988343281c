// The micro-kernel of both GEMMs. A lane is one output column, and each step broadcasts an input of
// each row. So every output is summed in the order of K, whatever the rows around it.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/arithmetic.h"

namespace moe::cpu {
namespace {

static_assert(kColumnUnit % (kMicroVectors * kLanes) == 0);

template <class Math, int kRows, int kVectors>
struct MicroKernel {
  typename Math::Accumulator accumulators[kRows][kVectors] = {};

  // Calls visit(accumulator, row, vector).
  template <class Visit>
  MOE_INLINE void for_each_accumulator(Visit visit) {
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      visit(accumulators[i / kVectors][i % kVectors], i / kVectors, i % kVectors);
    }
  }

  // input_at(row) gives the address of what multiplies the kVectors operands of `weights`.
  template <class InputAt>
  MOE_INLINE void step(const typename Math::Operand* weights, InputAt input_at) {
    MOE_UNROLL
    for (int row = 0; row < kRows; ++row) {
#ifdef MOE_HAS_BROADCAST_OPERANDS
      if constexpr (kVectors == 1 && Math::kDepth == 2) {
        accumulators[row][0] = multiply_add(weights[0], input_at(row), accumulators[row][0]);
        continue;
      }
#endif
      const auto input = Math::broadcast(input_at(row));
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        accumulators[row][v] = multiply_add(weights[v], input, accumulators[row][v]);
      }
    }
  }

  MOE_INLINE void add(const MicroKernel& other) {
    for_each_accumulator([&](auto& sum, int row, int v)
                             MOE_INLINE_LAMBDA { sum += other.accumulators[row][v]; });
  }
};

template <auto kValue>
constexpr std::integral_constant<decltype(kValue), kValue> kConstant{};

template <int kMost, class Body>
MOE_INLINE void with_constant(int value, Body body) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, body);
  }
  body(kConstant<kMost>);
}

// Calls body(first row, rows) for each micro-kernel, with `rows` as a compile-time constant.
template <int kMostRows, class Body>
MOE_INLINE void for_each_micro_tile(int first, int end, Body body) {
  for (int row = first; row < end;) {
    // The last two split their rows evenly, since very few cannot hide the multiplier's latency.
    const int left = end - row, count = left <= kMostRows      ? left
                                        : left < 2 * kMostRows ? left / 2
                                                               : kMostRows;
    with_constant<kMostRows>(count, [&](auto rows) MOE_INLINE_LAMBDA { body(row, rows); });
    row += count;
  }
}

}  // namespace
}  // namespace moe::cpu
