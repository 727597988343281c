// The primitives of plain.h for AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#define MOE_VECTOR_BYTES 32
#include "cpu/simd/types.h"

namespace moe::cpu {
namespace {

constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

MOE_INLINE Words widen(Shorts values) { return Words(_mm256_cvtepu16_epi32(__m128i(values))); }
MOE_INLINE Shorts widen(Bytes values) {
  return Shorts(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(int64_t(values))));
}
MOE_INLINE Shorts narrow(Words values) {
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(values)),
                                 _mm256_extracti128_si256(__m256i(values), 1)));
}

MOE_INLINE Words cycle_shorts(const uint8_t* eight, int) { return widen(read<Shorts>(eight)); }

MOE_INLINE Floats from_float16(Shorts values) { return _mm256_cvtph_ps(__m128i(values)); }
MOE_INLINE Shorts to_float16(Floats values) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace moe::cpu
