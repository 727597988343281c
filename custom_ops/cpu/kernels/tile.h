// What both products are made of: a tile of sums in registers.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/arithmetic.h"

namespace moe::cpu {
namespace {

// The first tile of rows reads a panel of weights where it lies. If more tiles follow, it keeps the
// operands that it made, and they read those from the L1 cache.
enum class Pass { kOnly, kFirst, kLater };

template <class Math, int kRows, Pass kPass>
struct Tile {
  using Operand = typename Math::Operand;

  Operand* kept;
  Floats sums[kRows][kTileVectors] = {};

  // Calls visit(sum, row, vector).
  template <class Visit>
  MOE_INLINE void for_each_sum(Visit visit) {
    MOE_UNROLL
    for (int i = 0; i < kRows * kTileVectors; ++i) {
      visit(sums[i / kTileVectors][i % kTileVectors], i / kTileVectors, i % kTileVectors);
    }
  }

  // load_weights(operands) fills in the weights, and input_of(row) gives what multiplies them.
  template <class LoadWeights, class InputOf>
  MOE_INLINE void step(LoadWeights load_weights, InputOf input_of) {
    Operand weights[kTileVectors];
    if constexpr (kPass != Pass::kLater) load_weights(weights);
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      if constexpr (kPass == Pass::kFirst) *kept++ = weights[v];
      if constexpr (kPass == Pass::kLater) weights[v] = *kept++;
    }
    MOE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Operand input = input_of(row);
      MOE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        sums[row][v] = multiply_add(input, weights[v], sums[row][v]);
      }
    }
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

// Calls body(first row, rows, pass) for each tile, the last two as compile-time constants.
template <int kMostRows, class Body>
MOE_INLINE void for_each_tile(int rows, Body body) {
  if (rows <= kMostRows) {
    return with_constant<kMostRows>(
        rows, [&](auto count) MOE_INLINE_LAMBDA { body(0, count, kConstant<Pass::kOnly>); });
  }
  body(0, kConstant<kMostRows>, kConstant<Pass::kFirst>);
  for (int row = kMostRows; row < rows;) {
    // The last two share their rows, since a tile of very few cannot hide the multiplier's latency.
    const int left = rows - row, count = left <= kMostRows      ? left
                                         : left < 2 * kMostRows ? left / 2
                                                                : kMostRows;
    with_constant<kMostRows>(count, [&](auto constant) MOE_INLINE_LAMBDA {
      body(row, constant, kConstant<Pass::kLater>);
    });
    row += count;
  }
}

}  // namespace
}  // namespace moe::cpu
