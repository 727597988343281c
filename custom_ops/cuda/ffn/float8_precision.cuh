// Whether a call's activations are rounded to FP8, and how finely.
#pragma once

#include <optional>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Nothing if the activations should keep their 16 bits.
std::optional<Residuals> choose_float8_residuals(const ExpertWeights& weights, Workload workload);

}  // namespace moe::cuda
