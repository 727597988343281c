#define MOE_SIMD_HEADER "cpu/simd/neon.h"
#include "cpu/kernels/table.h"

const moe::cpu::Kernels moe::cpu::kNeonBf16Kernels = moe::cpu::kKernels;
