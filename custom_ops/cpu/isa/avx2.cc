#define MOE_SIMD_HEADER "cpu/simd/avx2.h"
#include "cpu/kernels/table.h"

const moe::cpu::Kernels moe::cpu::kAvx2Kernels = moe::cpu::kKernels;
