// When the layer runs as GEMVs, and how they are divided up. See kernel.cuh.
#pragma once

#include <optional>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda::sm90::gemv {

inline constexpr int kWarpgroups = 4;
inline constexpr int kConsumerThreads = kWarpgroups * kWarpgroupThreads;
inline constexpr int kMostUnits = kConsumerThreads / kStripColumns;

struct Plan {
  int cluster;  // blocks in a cluster
  int units_each;
  int clusters_per_slot;
  int shared_clusters;  // for each token, after those of its slots

  MOE_INLINE int clusters_per_token(int top_k) const {
    return top_k * clusters_per_slot + shared_clusters;
  }
  // A barrier, the activations, the token, and the first GEMV's terms and partial sums.
  MOE_INLINE int scratch_bytes(int hidden) const {
    return kVectorBytes + 2 * (kMostUnits * kStripColumns + round_up(hidden, 4 * kBlockK)) +
           units_each * (2 * kPanelColumns + cluster * kWarpgroups * kStripColumns) * sizeof(float);
  }
};

// Nothing if the grouped kernel should be faster, or if this one cannot hold the problem.
std::optional<Plan> plan(const Gpu& gpu, const ExpertWeights& weights, int64_t shared_width,
                         const Workload& workload);

}  // namespace moe::cuda::sm90::gemv
