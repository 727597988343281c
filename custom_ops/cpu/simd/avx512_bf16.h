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

// Half a vector, in both halves.
MOE_INLINE Words load_twice(const void* from) {
  return Words(_mm512_broadcast_i64x4(read<__m256i>(from)));
}

MOE_INLINE Floats load_span(const void* from) { return _mm512_broadcast_f32x4(read<__m128>(from)); }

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

// Bytes `first` and `first` + 1 of each lane, read as FP8 and divided by 256, in bfloat16. All but
// the last step works on every byte, so the calls for `first` = 0 and 2 have it in common.
MOE_INLINE ShortPairs float8_pairs(Words bytes, int first) {
  using Codes = uint8_t __attribute__((vector_size(sizeof(Words))));
  const auto repeated = [](Bytes entries)
                            MOE_INLINE_LAMBDA { return _mm512_broadcast_i32x4(__m128i(entries)); };
  constexpr Bytes kByPair{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const __m512i codes = _mm512_shuffle_epi8(__m512i(bytes), repeated(kByPair));
  // A normal number's fields only move.
  const Words nibbles = Words(codes) & 0x0f0f0f0f;
  __m512i low = __m512i(nibbles << 4),
          high = __m512i((Words(codes) >> 4 & 0x07070707) | 0x38383838);
  // The magnitudes 0 to 14, which include the subnormals, and NaN are looked up by their low
  // nibble. Adding one clears bits 4 to 6 of just those.
  constexpr Bytes kLow{0,    0,    0x80, 0xc0, 0,    0x20, 0x40, 0x60,
                       0x80, 0x90, 0xa0, 0xb0, 0xc0, 0xd0, 0xe0, 0xc0};
  constexpr Bytes kHigh{0,    0x37, 0x37, 0x37, 0x38, 0x38, 0x38, 0x38,
                        0x38, 0x38, 0x38, 0x38, 0x38, 0x38, 0x38, 0x7f};
  const __mmask64 listed =
      _mm512_testn_epi8_mask(__m512i(Codes(codes) + 1), _mm512_set1_epi8(0x70));
  low = _mm512_mask_shuffle_epi8(low, listed, repeated(kLow), __m512i(nibbles));
  high = _mm512_mask_shuffle_epi8(high, listed, repeated(kHigh), __m512i(nibbles));
  high = __m512i(Words(high) | (Words(codes) & 0x80808080));
  return ShortPairs(first ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
}

}  // namespace
}  // namespace moe::cpu
