// The table of kernels for the instruction set that MOE_SIMD_HEADER describes.
#pragma once

#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/top_k.h"

namespace moe::cpu {
namespace {

void widen(const void* from, DType dtype, int64_t count, float* to) {
  with_type(dtype, [&](auto type) {
    FloatMath::convert(static_cast<const decltype(type)*>(from), count, to);
  });
}

constexpr Kernels kKernels{kIsa,          route,    reduce,   quantize, widen,
                           scratch_bytes, multiply, activate, add_term};

}  // namespace
}  // namespace moe::cpu
