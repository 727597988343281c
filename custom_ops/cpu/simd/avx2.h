// The primitives of plain.h for AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#define MOE_VECTOR_BYTES 32
#define MOE_HAS_INT16_PAIRS
#define MOE_HAS_FLOAT8_PAIRS
#include "cpu/simd/types.h"

namespace moe::cpu {
namespace {

constexpr int kMicroRows = 6;
constexpr int kMicroVectors = 2;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

MOE_INLINE Ints multiply_add(Int16Pairs a, Int16Pairs b, Ints c) {
  c += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(c));  // or GCC reorders the additions, and runs out of registers
  return c;
}

// The entry that each byte's low nibble names, or zero if its highest bit is set.
MOE_INLINE Words look_up_bytes(Words bytes, NibbleTable table) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(bytes)));
}

// The entries that one of the four nibbles of each 16 bits names. One shuffle serves two nibbles.
MOE_INLINE Int16Pairs look_up(ShortPairs codes, int nibble, NibbleTable table) {
  const Words bytes = look_up_bytes(Words(codes >> nibble % 2 * 4 & 0x0f0f), table);
  return Int16Pairs(ShortPairs(bytes) << (nibble < 2 ? 8 : 0)) >> 8;
}

// As in avx512_bf16.h. Without masks, the subnormals and NaN are mended by flipping bits.
MOE_INLINE ShortPairs float8_pairs(Words bytes, int first) {
  using Table = uint8_t __attribute__((vector_size(16)));
  constexpr NibbleTable kByPair{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const Words codes =
      Words(_mm256_shuffle_epi8(__m256i(bytes), _mm256_broadcastsi128_si256(__m128i(kByPair))));
  constexpr Table kHigh{0x38, 0x39, 0x3a, 0x3b, 0x3c, 0x3d, 0x3e, 0x3f,
                        0xb8, 0xb9, 0xba, 0xbb, 0xbc, 0xbd, 0xbe, 0xbf};
  // For NaN, and then the magnitudes 0 to 7.
  constexpr Table kLowFlips{0, 0, 0x10, 0xa0, 0xf0, 0x40, 0x70, 0x20, 0x10};
  constexpr Table kHighFlips{0x40, 0x38, 0x0f, 0x0f, 0x0f};
  const Words listed =
      (Words(_mm256_add_epi8(__m256i(codes), _mm256_set1_epi8(1))) & 0x7f7f7f7f) + 0x70707070;
  const auto low =
      __m256i((codes << 4 & 0xf0f0f0f0) ^ look_up_bytes(listed, NibbleTable(kLowFlips)));
  const auto high = __m256i(look_up_bytes(codes >> 4 & 0x0f0f0f0f, NibbleTable(kHigh)) ^
                            look_up_bytes(listed, NibbleTable(kHighFlips)));
  return ShortPairs(first ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
}

MOE_INLINE Words widen(Shorts values) { return Words(_mm256_cvtepu16_epi32(__m128i(values))); }
MOE_INLINE Shorts widen(Bytes values) {
  return Shorts(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(int64_t(values))));
}
MOE_INLINE Shorts narrow(Words values) {
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(values)),
                                 _mm256_extracti128_si256(__m256i(values), 1)));
}

MOE_INLINE Shorts half_of(Words pairs, int half) {
  const __m128i unzip = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i halves = _mm256_permute4x64_epi64(
      _mm256_shuffle_epi8(__m256i(pairs), _mm256_broadcastsi128_si256(unzip)), 0xd8);
  return Shorts(half ? _mm256_extracti128_si256(halves, 1) : _mm256_castsi256_si128(halves));
}

// Half a vector from each address.
MOE_INLINE Words load_halves(const void* low, const void* high) {
  return Words(_mm256_set_m128i(read<__m128i>(high), read<__m128i>(low)));
}

MOE_INLINE Floats load_span(const void* from) {
  return Floats(_mm256_broadcastsi128_si256(read<__m128i>(from)));
}

MOE_INLINE Floats from_float16(Shorts values) { return _mm256_cvtph_ps(__m128i(values)); }
MOE_INLINE Shorts to_float16(Floats values) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace moe::cpu
