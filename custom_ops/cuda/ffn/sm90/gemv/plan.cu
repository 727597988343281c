#include "cuda/ffn/sm90/gemv/plan.cuh"

namespace moe::cuda::sm90::gemv {
namespace {

constexpr int kLargestCluster = 8;
constexpr int kMostScratchBytes = 64 << 10;

// Of a GEMV against the grouped kernel, fitted to an H100.
struct Costs {
  double slowdown;
  double again;       // of reading an expert for a further slot, mostly from the L2
  double head_start;  // in microseconds
};

// The fewer the bits, the more of the time goes to expanding them.
Costs costs_for(int bits) {
  if (bits == 4) return {1.02, 0.85, 13};
  return bits == 8 ? Costs{1.04, 0.6, 7} : Costs{1.04, 0.35, 4.5};
}

// The grouped kernel cannot be over sooner than one multiprocessor gets through a panel of each
// matrix.
bool beats_grouped_kernel(const ExpertWeights& weights, int64_t shared_width,
                          const Workload& workload) {
  constexpr double kBytesPerMicrosecond = 3.1e6, kPanelColumnsPerMicrosecond = 250;
  const int bits = describe(weights.format).bits;
  const double hidden = weights.hidden(), width = weights.width(), experts = weights.experts;
  const double experts_hit =
      experts * (1 - std::pow(1 - std::min(1.0, workload.top_k / experts), workload.tokens));
  const double feature_time = 3 * hidden * bits / 8 / kBytesPerMicrosecond;
  const double once = (experts_hit * width + shared_width) * feature_time;
  const double again =
      workload.tokens * (workload.top_k * width + shared_width) * feature_time - once;
  const auto [slowdown, cost_again, head_start] = costs_for(bits);
  const double panel_time = (hidden + width) / kPanelColumnsPerMicrosecond;
  return workload.tokens == 1 ||
         slowdown * once + cost_again * again < head_start + std::max(once, panel_time);
}

}  // namespace

std::optional<Plan> plan(const Gpu& gpu, const ExpertWeights& weights, int64_t shared_width,
                         const Workload& workload) {
  const int blocks = gpu.multiprocessors();
  if (workload.rows() > blocks || !beats_grouped_kernel(weights, shared_width, workload)) return {};

  // Equal parts matter more than using every multiprocessor.
  const int units = ceil_div(weights.width(), kStripColumns),
            shared_units = ceil_div(shared_width, kStripColumns);
  std::optional<Plan> best;
  double best_blocks = 0;
  for (int cluster = 1; cluster <= kLargestCluster && best_blocks < blocks; ++cluster) {
    // A cluster lies in one of the 8 GPCs, whose sizes are even but differ from card to card.
    const int room = blocks - (cluster > 2 ? 8 * (cluster - 1) : 0);
    for (int each = 1; each <= kMostUnits; ++each) {
      const Plan plan{cluster, each, ceil_div(units, each), ceil_div(shared_units, each)};
      if (workload.tokens * plan.clusters_per_token(workload.top_k) * cluster > room) continue;
      const double busy_blocks =
          double(workload.tokens) * (workload.top_k * units + shared_units) * cluster / each;
      if (busy_blocks > 1.1 * best_blocks &&
          plan.scratch_bytes(weights.hidden()) <= kMostScratchBytes)
        best = plan, best_blocks = busy_blocks;
      break;
    }
    if (cluster * kWarpgroups * kBlockK >= weights.hidden()) break;
  }
  return best;
}

}  // namespace moe::cuda::sm90::gemv
