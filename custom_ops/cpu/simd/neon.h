// The primitives of plain.h for NEON, and those for pairs of bfloat16 where it has them.
#pragma once

#include <arm_neon.h>

#define MOE_VECTOR_BYTES 16
#include "cpu/simd/types.h"

namespace moe::cpu {
namespace {

constexpr int kMicroRows = 5;
constexpr int kMicroVectors = 4;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

MOE_INLINE Words widen(Shorts values) { return vmovl_u16(values); }
MOE_INLINE Shorts widen(Bytes values) {
  return vget_low_u16(vmovl_u8(vcreate_u8(uint32_t(values))));
}
MOE_INLINE Shorts narrow(Words values) { return vmovn_u32(values); }

MOE_INLINE Shorts half_of(Words pairs, int half) { return narrow(pairs >> 16 * half); }

MOE_INLINE Floats load_span(const void* from) { return read<Floats>(from); }

MOE_INLINE Floats from_float16(Shorts values) { return vcvt_f32_f16(float16x4_t(values)); }
MOE_INLINE Shorts to_float16(Floats values) { return Shorts(vcvt_f16_f32(values)); }

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define MOE_HAS_BFLOAT16_PAIRS

MOE_INLINE Floats multiply_add(ShortPairs a, ShortPairs b, Floats c) {
  return vbfdotq_f32(c, vreinterpretq_bf16_u16(a), vreinterpretq_bf16_u16(b));
}
#endif

}  // namespace
}  // namespace moe::cpu
