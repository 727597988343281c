// How the Hopper FFN kernel is set up for a problem. None of this changes a bit of the result.
#pragma once

#include "cuda/hopper/ffn_layout.cuh"

namespace moe::cuda::hopper {

template <class Format>
class Tuning {
 public:
  // Room for a busy expert, yet small enough to leave stages for the weights. An expert with still
  // more rows just gets more tiles.
  static int tile_rows(Workload workload) {
    if (Format::kFloat8Inputs) return kMostRows<Format>;
    const double busy = kBlocksPerStage<Format> > 1 ? 2 * workload.rows_per_expert
                                                    : 2.5 * workload.rows_per_expert + 16;
    const int64_t rows = std::min<int64_t>(std::ceil(busy), workload.rows);
    return std::min<int64_t>(round_up(rows, RowMap::kBoxRows), kMostRows<Format>);
  }

  explicit Tuning(const FfnProblem& problem)
      : problem_(problem), rows_per_expert_(problem.workload.rows_per_expert) {}

  // While one team can keep up with memory, tiles of a single panel share the work out more evenly.
  int teams_per_tile() const { return kIsPlain<Format> && rows_per_expert_ <= 40 ? 1 : kTeams; }

  Rings rings() const {
    if (Format::kFloat8Inputs) return kFloat8Rings;
    const int block_bytes = problem_.tile_rows * kSwizzleBytes;
    const int token_bytes = kBlocksPerStage<Format> * block_bytes;
    const int weights = std::min(
        Memory::kBytesForStages / (Memory::kBytesPerWeightStage + token_bytes), kMostStages);
    // The scheduler rides on the tokens' ring. Deeper than that of the weights, it draws its
    // tickets too soon, which pays only where the teams run out of step.
    const int room =
        (Memory::kBytesForStages - weights * Memory::kBytesPerWeightStage) / token_bytes;
    const bool in_step = teams_per_tile() == 1 || kBlocksPerStage<Format> > 1;
    return {weights, std::min({room, weights + (in_step ? 0 : 2), kMostStages}), block_bytes};
  }

  // DRAM is quickest with 48 to 64 KiB in flight for each multiprocessor. More scatters its
  // accesses.
  int stages_in_flight() const {
    const int bytes = teams_per_tile() == 1 ? 48 << 10 : 36 << 10;
    return is_memory_bound() ? std::min(bytes / Memory::Loader::kBytes, rings().weight_stages)
                             : rings().weight_stages;
  }

  // Where an expert's matrix outgrows the L2, several of its row tiles should read it at one time.
  int band(const Product& product) const {
    const bool has_several_tiles = rows_per_expert_ > 0.75 * problem_.tile_rows;
    const int band = kMostRows<Format> > 128 ? 8 : 16;
    return has_several_tiles && product.weights.inputs * product.weights.outputs > (8 << 20) ? band
                                                                                             : 1;
  }

  // Weights that are read once should leave the L2 to the activations, if those fit.
  uint64_t weight_cache_hint() const {
    const double activation_bytes = 2 * rows_per_expert_ * problem_.experts *
                                    (problem_.down.weights.inputs + problem_.down.weights.outputs);
    const bool streams =
        rows_per_expert_ <= 0.75 * kMostRows<Format> && activation_bytes <= (16 << 20);
    return uint64_t(streams ? cute::TMA::CacheHintSm90::EVICT_FIRST
                            : cute::TMA::CacheHintSm90::EVICT_NORMAL);
  }

 private:
  using Memory = SharedMemory<Format>;

  bool is_memory_bound() const { return rows_per_expert_ <= (Format::kScaled ? 64 : 160); }

  const FfnProblem& problem_;
  double rows_per_expert_;
};

}  // namespace moe::cuda::hopper
