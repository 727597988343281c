#include "cuda/ffn/sm90/gemv/plan.cuh"

namespace moe::cuda::sm90::gemv {
namespace {

constexpr int kLargestCluster = 8;
constexpr int kMostScratchBytes = 64 << 10;

// By two estimates in microseconds, fitted to an H100, which leave out the costs that both have.
bool beats_grouped_kernel(const ExpertWeights& weights, int64_t shared_width,
                          const Workload& workload) {
  constexpr double kBytesPerMicrosecond = 3.1e6;
  const FormatInfo format = describe(weights.format);
  const double hidden = weights.hidden(), width = weights.width(), experts = weights.experts;
  const double experts_hit =
      experts * (1 - std::pow(1 - std::min(1.0, workload.top_k / experts), workload.tokens));
  const double distinct = 3 * hidden * (experts_hit * width + shared_width);
  const double streaming = distinct * format.bits / 8 / kBytesPerMicrosecond;

  // A GEMV reads an expert again for each further slot, mostly from the L2. It also fetches twice
  // the cache lines that two of a block's units have a part of.
  constexpr double kRepeatedWeightsPerMicrosecond = 13e6;
  const bool splits_lines = !format.interleaved && weights.width() % kStripColumns != 0;
  const double slowdown = splits_lines ? 1.25 : 1.05;
  const double all = 3 * hidden * workload.tokens * (workload.top_k * width + shared_width);
  const double gemv = slowdown * streaming + (all - distinct) / kRepeatedWeightsPerMicrosecond;

  // The grouped kernel sorts first, and each of its GEMMs also lasts at least as long as a tile.
  constexpr double kTileInputsPerMicrosecond = 320;
  const double grouped = (format.bits == 16 ? 4.7 : 7.0) +
                         std::hypot(streaming * 2 / 3, hidden / kTileInputsPerMicrosecond) +
                         std::hypot(streaming / 3, width / kTileInputsPerMicrosecond);
  return workload.tokens == 1 || gemv < grouped;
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
