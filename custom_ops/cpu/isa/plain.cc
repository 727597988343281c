#define MOE_SIMD_HEADER "cpu/simd/plain.h"
#include "cpu/kernels/table.h"

const moe::cpu::Kernels moe::cpu::kPlainKernels = moe::cpu::kKernels;
