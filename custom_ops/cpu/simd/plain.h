// The primitives for any CPU, in the compiler's generic vectors. The other headers here define the
// same names.
#pragma once

#define MOE_VECTOR_BYTES 16
#include "cpu/simd/types.h"

namespace moe::cpu {
namespace {

// The sums that a product keeps in registers.
constexpr int kTileRows = 3;
constexpr int kTileVectors = 4;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

MOE_INLINE Words widen(Shorts values) { return __builtin_convertvector(values, Words); }
MOE_INLINE Shorts widen(Bytes values) { return __builtin_convertvector(values, Shorts); }
MOE_INLINE Shorts narrow(Words values) { return __builtin_convertvector(values, Shorts); }

// Lane i gets number (first + i) % 8 of eight 16-bit words. `first` is a multiple of kLanes.
MOE_INLINE Words cycle_shorts(const uint8_t* eight, int first) {
  return widen(read<Shorts>(eight + first % 8 * 2));
}

MOE_INLINE Floats from_float16(Shorts values) {
  const Words bits = widen(values), size = (bits & 0x7fff) << 13;
  // Subnormals go through integers, since arithmetic on subnormal floats is slow.
  const Floats small = __builtin_convertvector(Ints(bits & 0x3ff), Floats) * 0x1p-24f;
  const Words normal = Ints(size) >= 31 << 23 ? size | 255u << 23 : size + (112u << 23);
  return Floats((Ints(size) < 1 << 23 ? Words(small) : normal) | (bits & 0x8000) << 16);
}

MOE_INLINE Shorts to_float16(Floats values) {
  const Words bits = Words(values), size = bits & 0x7fffffff;
  // Adding 0.5 rounds to the subnormals' step of 2^-24.
  const Words small = Words(Floats(size) + 0.5f) - (126u << 23);
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words finite = Floats(size) < 0x1p-14f ? small : Floats(size) < 65520.0f ? normal : 0x7c00;
  return narrow((values == values ? finite : 0x7e00) | (bits >> 16 & 0x8000));
}

}  // namespace
}  // namespace moe::cpu
