// wgmma of 64 by kRows accumulators, 32 bytes of inputs deep.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // every multiple of 8
#include <cute/arch/mma_sm90.hpp>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda::sm90 {

namespace gmma = cute::SM90::GMMA;

// A tile of 128-byte swizzled rows. K runs across the rows for [K,N] weights, else along them.
// Only the descriptor's low word moves: a 64-bit sum would put a carry between two wgmmas.
struct Descriptor {
  uint32_t vector;

  __device__ Descriptor operator+(uint32_t vectors) const { return {vector + vectors}; }

  __device__ __forceinline__ uint64_t bits() const {
    cute::GmmaDescriptor layout;
    layout.bitfield.layout_type_ = uint8_t(gmma::LayoutType::B128);
    layout.bitfield.stride_byte_offset_ = 8 * kSwizzleBytes / kVectorBytes;
    asm("mov.b64 %0, {%1, %2};" : "=l"(layout.desc_) : "r"(vector), "r"(layout.reg32_[1]));
    return layout.desc_;
  }
};

__device__ __forceinline__ Descriptor describe(const char* tile) {
  return {shared_address(tile) / kVectorBytes};
}

inline constexpr int kStepAlongRows = kMmaK * 2 / 16;
inline constexpr int kStepAcrossRows = kMmaK * kSwizzleBytes / 16;

template <class T, int kRows>
class Wgmma {
 public:
  template <gmma::Major kMajor>  // of the M operand
  static __device__ __forceinline__ void run(Descriptor m_side, Descriptor n_side,
                                             float* accumulators, bool add) {
    using Op = decltype(gmma::ss_op_selector<Element, Element, float, Shape, kMajor>());
    issue<Op>(Registers{}, accumulators, add, m_side.bits(), n_side.bits());
  }

  static __device__ __forceinline__ void run(const uint32_t (&weights)[4], Descriptor tokens,
                                             float* accumulators, bool add) {
    using Op = decltype(gmma::rs_op_selector<Element, Element, float, Shape>());
    issue<Op>(Registers{}, accumulators, add, weights[0], weights[1], weights[2], weights[3],
              tokens.bits());
  }

  // Keeps the compiler from moving uses of the accumulators across a wait.
  static __device__ __forceinline__ void pin(float* accumulators) {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) cute::warpgroup_fence_operand(accumulators[i]);
  }

 private:
  static constexpr bool kIsFp8 = sizeof(T) == 1;
  using Element = std::conditional_t<
      kIsFp8, T, std::conditional_t<std::is_same_v<T, BFloat16>, cute::bfloat16_t, cute::half_t>>;
  using Shape =
      cute::Shape<cute::Int<kStripColumns>, cute::Int<kRows>, cute::Int<kMmaK * 2 / sizeof(T)>>;
  using Registers = std::make_index_sequence<kRows / 2>;

  template <class Op, size_t... kIndex, class... Operands>
  static __device__ __forceinline__ void issue(std::index_sequence<kIndex...>, float* accumulators,
                                               bool add, Operands... operands) {
    Op::fma(operands..., accumulators[kIndex]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }
};

}  // namespace moe::cuda::sm90
