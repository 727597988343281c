// The experts for a given routing.
#pragma once

#include "cuda/ffn/choice.cuh"

namespace moe::cuda {

Workload workload_of(const ExpertsTask& task);
void enqueue(const Gpu& gpu, const KernelChoice& choice, const RoutedTokens& task);

}  // namespace moe::cuda
