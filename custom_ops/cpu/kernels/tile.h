// What both products are made of: a tile of sums in registers, and a prefetcher that keeps pace.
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
template <class Body>
MOE_INLINE void for_each_tile(int rows, Body body) {
  if (rows <= kTileRows) {
    return with_constant<kTileRows>(
        rows, [&](auto count) MOE_INLINE_LAMBDA { body(0, count, kConstant<Pass::kOnly>); });
  }
  body(0, kConstant<kTileRows>, kConstant<Pass::kFirst>);
  for (int row = kTileRows; row < rows; row += kTileRows) {
    with_constant<kTileRows>(rows - row, [&](auto count) MOE_INLINE_LAMBDA {
      body(row, count, kConstant<Pass::kLater>);
    });
  }
}

// Fetches the weights that come next, in the order of their addresses and spread evenly over the
// present arithmetic. The hardware's own prefetcher reaches half the rate.
class Lookahead {
 public:
  // The weights lie in runs of `run` bytes, `stride` apart.
  MOE_INLINE Lookahead(uintptr_t start, int64_t run, int64_t stride)
      : at_(start), run_end_(start + run), gap_(stride - run), stride_(stride) {}

  // The prefetches in one step of a tile, if the first pass reads `step_bytes` in a step.
  MOE_INLINE static constexpr int prefetches(Pass pass, int step_bytes) {
    return ceil_div(step_bytes, pass == Pass::kLater ? 2 * kCacheLine : kCacheLine);
  }

  // Sets the pace to fetch `bytes` while `rows` rows take `steps` steps.
  MOE_INLINE void spread(int64_t bytes, int rows, int64_t steps, int step_bytes) {
    const int each = prefetches(Pass::kFirst, step_bytes) +
                     (rows - 1) / kTileRows * prefetches(Pass::kLater, step_bytes);
    pace_ = min<int64_t>(ceil_div(bytes, steps * each), kCacheLine);
  }

  template <Pass kPass, int kStepBytes>
  MOE_INLINE void step() {
    constexpr int kPrefetches = prefetches(kPass, kStepBytes);
    MOE_UNROLL
    for (int i = 0; i < kPrefetches; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 3);
      at_ += pace_;
      if (__builtin_expect(at_ >= run_end_, false)) {
        at_ += gap_;
        run_end_ += stride_;
      }
    }
  }

 private:
  uintptr_t at_;  // an integer, since it may run past the weights
  uintptr_t run_end_;
  int64_t gap_;
  int64_t stride_;
  int64_t pace_ = 0;
};

}  // namespace
}  // namespace moe::cpu
