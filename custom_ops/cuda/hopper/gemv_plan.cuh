// When the layer runs as matrix-vector products, and how they are shared out. See gemv.cuh.
#pragma once

#include <optional>

#include "cuda/ffn/kernels.cuh"

namespace moe::cuda::hopper::gemv {

inline constexpr int kTeams = 4;
inline constexpr int kThreads = kTeams * kPanelThreads;

struct Plan {
  int cluster;  // blocks in a cluster
  int units_each;
  int clusters_per_token;
  int other_bytes;  // of shared memory
  int bytes_for_stages;
};

// Nothing if the tiled kernel should be faster, or if this one cannot hold the problem.
std::optional<Plan> plan(const Gpu& gpu, const Kernels& kernels, const ExpertWeights& weights,
                         int64_t tokens, int top_k);

// The task's `slot_weights` may be absent, for weights of one.
void run(const Gpu& gpu, Workspace& workspace, const Kernels& kernels, const Plan& plan,
         const ExpertsTask& task);

}  // namespace moe::cuda::hopper::gemv
