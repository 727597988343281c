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
#define MOE_HAS_FIELD_SHUFFLES
#include "cpu/simd/types.h"

namespace moe::cpu {
namespace {

constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

MOE_INLINE Words widen(Shorts values) { return Words(_mm512_cvtepu16_epi32(__m256i(values))); }
MOE_INLINE Shorts widen(Bytes values) { return Shorts(_mm256_cvtepu8_epi16(__m128i(values))); }
MOE_INLINE Shorts narrow(Words values) { return Shorts(_mm512_cvtepi32_epi16(__m512i(values))); }

MOE_INLINE Words cycle_shorts(const uint8_t* eight, int) {
  return widen(Shorts(_mm256_broadcastsi128_si256(read<__m128i>(eight))));
}

MOE_INLINE Floats from_float16(Shorts values) { return _mm512_cvtph_ps(__m256i(values)); }
MOE_INLINE Shorts to_float16(Floats values) {
  return Shorts(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Adds to each lane of `c` the two products of that lane's bfloat16 values.
MOE_INLINE Floats multiply_add(ShortPairs a, ShortPairs b, Floats c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}

// Rounds to bfloat16, with `low` first.
MOE_INLINE ShortPairs to_pairs(Floats low, Floats high) {
  return ShortPairs(_mm512_cvtne2ps_pbh(high, low));
}

// Lane 8i + w is byte i of word w, less 128. The byte goes straight into the mantissa of 2^15.
MOE_INLINE Floats centred_bytes(const uint8_t* eight) {
  constexpr float kBase = 32768;
  const Words sources = Words{0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15} << 8;
  const __m512i floats =
      _mm512_mask_shuffle_epi8(__m512i(kBase - Floats{}), 0x2222222222222222,
                               _mm512_broadcast_i32x4(read<__m128i>(eight)), __m512i(sources));
  return Floats(floats) - (kBase + 128);
}

// Entry 8i + w is nibble i of word w, less 8. The look-up takes five bits, so the table repeats.
MOE_INLINE ShortPairs centred_nibbles(const uint8_t* eight) {
  const Floats values = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  const Words shifts = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
  const Words nibbles = Words(_mm512_broadcast_i32x4(read<__m128i>(eight))) >> shifts;
  return ShortPairs(_mm512_permutexvar_epi16(__m512i(nibbles), __m512i(to_pairs(values, values))));
}

// 32 FP8 values over 256. Subnormals and NaN have no place to move their fields to, and are looked
// up instead: one more than their code has a zero exponent.
MOE_INLINE ShortPairs shrunk_float8(const uint8_t* bytes) {
  const Floats special =
      Floats{__builtin_nanf(""), 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14} * 0x1p-17f;
  const ShortPairs codes = ShortPairs(_mm512_cvtepi8_epi16(read<__m256i>(bytes))), next = codes + 1;
  const __m512i magnitudes =
      _mm512_mask_permutexvar_epi16(__m512i((codes << 4 & 0x7f0) + 0x3800),
                                    _mm512_testn_epi16_mask(__m512i(next), _mm512_set1_epi16(0x70)),
                                    __m512i(next), __m512i(to_pairs(special, special)));
  return ShortPairs(magnitudes) | (codes & 0x8000);
}

}  // namespace
}  // namespace moe::cpu
