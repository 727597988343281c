// The primitives of plain.h for AVX-512, and those for pairs of bfloat16.
#pragma once

// GCC 12 warns of the intrinsics' own undefined vectors.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#define MOE_VECTOR_BYTES 64
#define MOE_HAS_BFLOAT16_PAIRS
#define MOE_HAS_INT16_PAIRS
#define MOE_HAS_FLOAT8_PAIRS
#define MOE_HAS_BROADCAST_OPERANDS
#include "cpu/simd/types.h"

namespace moe::cpu {
namespace {

constexpr int kMicroRows = 6;
constexpr int kMicroVectors = 4;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

MOE_INLINE Words widen(Shorts values) { return Words(_mm512_cvtepu16_epi32(__m256i(values))); }
MOE_INLINE Shorts widen(Bytes values) { return Shorts(_mm256_cvtepu8_epi16(__m128i(values))); }
MOE_INLINE Shorts narrow(Words values) { return Shorts(_mm512_cvtepi32_epi16(__m512i(values))); }

MOE_INLINE Shorts half_of(Words pairs, int half) { return narrow(pairs >> 16 * half); }

// Half a vector from each address.
MOE_INLINE Words load_halves(const void* low, const void* high) {
  return Words(
      _mm512_inserti64x4(_mm512_castsi256_si512(read<__m256i>(low)), read<__m256i>(high), 1));
}

MOE_INLINE Floats from_float16(Shorts values) { return _mm512_cvtph_ps(__m256i(values)); }
MOE_INLINE Shorts to_float16(Floats values) {
  return Shorts(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Adds to each lane of `c` the two products of that lane's bfloat16 values.
MOE_INLINE Floats multiply_add(ShortPairs a, ShortPairs b, Floats c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}

MOE_INLINE Ints multiply_add(Int16Pairs a, Int16Pairs b, Ints c) {
  asm("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));  // GCC 12's intrinsic copies `c` about
  return c;
}

// The same with one pair for every lane. GCC would load it by an instruction of its own.
MOE_INLINE Floats multiply_add(ShortPairs a, const BFloat16* pair, Floats c) {
  asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(c) : "v"(a), "m"(*(const BFloat16(*)[2])pair));
  return c;
}

MOE_INLINE Ints multiply_add(Int16Pairs a, const int16_t* pair, Ints c) {
  asm("vpdpwssd %2%{1to16%}, %1, %0" : "+v"(c) : "v"(a), "m"(*(const int16_t (*)[2])pair));
  return c;
}

// The entries that one of the four nibbles of each 16 bits names.
MOE_INLINE Int16Pairs look_up(ShortPairs codes, int nibble, NibbleTable table) {
  // The instruction reads five bits, so the table repeats.
  Int16Pairs entries;
  MOE_UNROLL
  for (int i = 0; i < 32; ++i) entries[i] = table[i % 16];
  return Int16Pairs(_mm512_permutexvar_epi16(__m512i(codes >> 4 * nibble), __m512i(entries)));
}

// Bytes `first` and `first` + 1 of each lane, read as FP8 and divided by 256, in bfloat16.
MOE_INLINE ShortPairs float8_pairs(Words bytes, int first) {
  const Words lane_starts = Words(_mm512_set4_epi32(12, 8, 4, 0));
  const Words each_twice = (lane_starts + first) * 0x01010101 + 0x01010000;
  const ShortPairs codes = ShortPairs(_mm512_shuffle_epi8(__m512i(bytes), __m512i(each_twice)));
  // A normal number's fields only move. Subnormals and NaN are looked up: adding one wraps NaN
  // round to zero, so that the table covers the codes whose bits 4 to 6 are then clear.
  const ShortPairs next = codes + 1;
  const Floats special =
      Floats{__builtin_nanf(""), 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14} * 0x1p-17f;
  const __m512i magnitudes =
      _mm512_mask_permutexvar_epi16(__m512i((codes << 4 & 0x7f0) + 0x3800),
                                    _mm512_testn_epi16_mask(__m512i(next), _mm512_set1_epi16(0x70)),
                                    __m512i(next), __m512i(_mm512_cvtne2ps_pbh(special, special)));
  return ShortPairs(magnitudes) | (codes & 0x8000);
}

}  // namespace
}  // namespace moe::cpu
