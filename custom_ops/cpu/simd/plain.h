// The primitives for any CPU, in the compiler's generic vectors. The other headers here define the
// same names.
#pragma once

#define MOE_VECTOR_BYTES 16
#include "cpu/simd/types.h"

namespace moe::cpu {
namespace {

// The micro-kernel's accumulators: rows, and vectors of columns.
constexpr int kMicroRows = 3;
constexpr int kMicroVectors = 4;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

MOE_INLINE Words widen(Shorts values) { return __builtin_convertvector(values, Words); }
MOE_INLINE Shorts widen(Bytes values) { return __builtin_convertvector(values, Shorts); }
MOE_INLINE Shorts narrow(Words values) { return __builtin_convertvector(values, Shorts); }

// The low (0) or high (1) 16 bits of each lane.
MOE_INLINE Shorts half_of(Words pairs, int half) { return narrow(pairs >> 16 * half); }

// One span's bits, in every span.
MOE_INLINE Floats load_span(const void* from) { return read<Floats>(from); }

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
