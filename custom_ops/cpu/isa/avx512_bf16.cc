#define MOE_SIMD_HEADER "cpu/simd/avx512_bf16.h"
#include "cpu/kernels/table.h"

const moe::cpu::Kernels moe::cpu::kAvx512Bf16Kernels = moe::cpu::kKernels;
