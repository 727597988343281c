// The micro-kernel of both GEMMs with dense [N,K] weights.
//
// Each span of a vector belongs to one output, and its four lanes run along K. So 128 bits of a
// column are an operand as they lie. One side of the product has a different row or column in each
// span, and the other repeats one. Either way an output adds the same terms in the same order: four
// chains through a slice of K, then the chains, then the slices.
#pragma once

#include "cpu/kernels/micro_kernel.h"

namespace moe::cpu {
namespace {

// Multiplies kCount operands of inputs by kSpanLanes operands of weights.
template <class Math, int kCount>
class SpanKernel {
  using Operand = typename Math::Operand;

 public:
  template <class InputAt, class WeightAt>
  MOE_INLINE void step(InputAt input_at, WeightAt weight_at) {
    if constexpr (kCount < kSpanLanes) {
      outer_product<kCount, kSpanLanes>(
          input_at, weight_at, [&](int i, int w) MOE_INLINE_LAMBDA { return &chains_[i][w]; });
    } else {
      outer_product<kSpanLanes, kCount>(
          weight_at, input_at, [&](int w, int i) MOE_INLINE_LAMBDA { return &chains_[i][w]; });
    }
  }

  // For one operand of inputs. Lane w of each span has that span's sum with the w-th weights.
  MOE_INLINE Floats sums(int input) const {
    const Floats* chains = chains_[input];
    return fold<2>(fold<1>(chains[0], chains[1]), fold<1>(chains[2], chains[3]));
  }

 private:
  // The shorter side is held in registers while the other passes.
  template <int kHeld, int kPassing, class HeldAt, class PassingAt, class ChainAt>
  MOE_INLINE static void outer_product(HeldAt held_at, PassingAt passing_at, ChainAt chain_at) {
    Operand held[kHeld];
    MOE_UNROLL
    for (int h = 0; h < kHeld; ++h) held[h] = in_register(held_at(h));
    MOE_UNROLL
    for (int p = 0; p < kPassing; ++p) {
      const Operand passing = in_register(passing_at(p));
      MOE_UNROLL
      for (int h = 0; h < kHeld; ++h) {
        *chain_at(h, p) = multiply_add(held[h], passing, *chain_at(h, p));
      }
    }
  }

  Floats chains_[kCount][kSpanLanes] = {};
};

constexpr int kMostSpanOperands = kIsa.accumulators / kSpanLanes;

// How both GEMMs cut K, which decides the bits.
template <class T, class Math>
struct SpanDepths {
  static constexpr int kStep = kSpanLanes * Math::kDepth;
  static constexpr int kLine = kCacheLine / sizeof(T);
  // One vector of columns then fills a good part of the L1 cache.
  static constexpr int kSlice =
      min<int>((16 << 10) / (kLanes * sizeof(typename Math::Scalar)), kNkDepthUnit);

  // Of the slice that starts where `left` inputs remain. What fills no line is a slice of its own.
  MOE_INLINE static int slice(unsigned left) {
    return left < kLine ? left : min<int>(left / kLine * kLine, kSlice);
  }

  // Copies up to a line of values, which zeros make whole.
  static const T* padded(const T* values, int count, T (&line)[kLine]) {
    __builtin_memset(line, 0, sizeof line);
    return static_cast<const T*>(__builtin_memcpy(line, values, count * sizeof(T)));
  }
};

}  // namespace
}  // namespace moe::cpu
