// The layer for a handful of slots, as matrix-vector products: no sort, no tiles and no combine.
#pragma once

#include "cuda/gpu.cuh"

namespace moe::cuda::hopper {

// Whether run_as_gemv can run this many slots, and should be faster than the tiled kernel.
bool prefers_gemv(const ExpertWeights& weights, int64_t tokens, int top_k);

// `slot_weights` may be absent, for weights of one.
void run_as_gemv(const Gpu& gpu, Workspace& workspace, const ExpertsTask& task);

}  // namespace moe::cuda::hopper
