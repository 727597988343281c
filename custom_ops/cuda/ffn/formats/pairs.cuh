// Arithmetic on two 16-bit values in a register, with which decoders expand their codes.
#pragma once

#include "cuda/elements.cuh"

namespace moe::cuda {

inline constexpr uint32_t kBothHalves = 0x00010001;

// (bits & kMask) | kSet in one instruction. Left to itself, the compiler spends one on each
// constant.
template <uint32_t kMask, uint32_t kSet, bool kInvert = false>
__device__ __forceinline__ uint32_t mask_and_set(uint32_t bits) {
  constexpr int kTable = ((kInvert ? 0x0f : 0xf0) & 0xcc) | 0xaa;
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(bits) : "n"(kMask), "n"(kSet), "n"(kTable));
  return bits;
}

template <class T>
__device__ __forceinline__ uint32_t subtract(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hsub2(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

template <class T>
__device__ __forceinline__ uint32_t multiply(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

template <class T>
__device__ __forceinline__ uint32_t both(float value) {
  return pack<T>(value, value);
}

// One half of a pair, in both halves.
template <class T>
__device__ __forceinline__ uint32_t spread(uint32_t pair, int half) {
  const auto values = bit_cast<Pair<T>>(pair);
  return bit_cast<uint32_t>(half ? Pair<T>(values.y, values.y) : Pair<T>(values.x, values.x));
}

// Sign-extended and shifted, an E4M3 byte has its fields where a T has them. The value is then too
// small by the difference of the exponents' biases.
template <class T>
struct E4m3As {
  static constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
  static constexpr float kRebias = kIsFloat16 ? 0x1p8f : 0x1p120f;

  static __device__ __forceinline__ uint32_t pair(uint32_t two_bytes) {
    constexpr int kShift = kIsFloat16 ? 7 : 4;
    asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(two_bytes));
    return two_bytes << kShift & (0x8000 | 0x7f << kShift) * kBothHalves;
  }
};

}  // namespace moe::cuda
