// The last step of the GEMVs.
#pragma once

#include "cuda/ffn/choice.cuh"

namespace moe::cuda::sm90::gemv {

// Writes the task's output: its addend, and the sum of [T, parts, H] over the parts.
void enqueue_sum(const Gpu& gpu, const RoutedTokens& task, const float* partial_sums, int parts);

}  // namespace moe::cuda::sm90::gemv
