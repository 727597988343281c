// How the grouped kernel is set up for a problem. None of this changes a bit of the result.
#pragma once

#include "cuda/ffn/choice.cuh"
#include "cuda/ffn/sm90/grouped/kernel.cuh"

namespace moe::cuda::sm90::grouped {

template <class Decoder>
class Tuning {
 public:
  // Room for a busy expert, yet small enough to leave stages for the weights. An expert with still
  // more rows just gets more tiles.
  static int tile_rows(const Workload& workload) {
    if (Decoder::kFp8Inputs) return kMostRows<Decoder>;
    const double busy =
        kIsDeep ? 2 * workload.rows_per_expert : 2.5 * workload.rows_per_expert + 16;
    const int64_t rows = std::min<int64_t>(std::ceil(busy), workload.rows());
    return std::min<int64_t>(round_up(rows, RowMap::kBoxRows), kMostRows<Decoder>);
  }

  Tuning(const Gpu& gpu, const GroupedProblem& problem)
      : problem_(problem),
        blocks_(gpu.multiprocessors()),
        rows_per_expert_(problem.workload.rows_per_expert) {}

  // While one consumer can keep up with memory, tiles of a single panel balance the blocks better.
  int panels_per_tile() const {
    const bool leaves_blocks_idle =
        kIsDeep && routed_tiles() * problem_.routed.up.panels() <= blocks_;
    return (kIsDense<Decoder> && rows_per_expert_ <= 40) || leaves_blocks_idle ? 1 : kConsumers;
  }

  Rings rings() const {
    if (Decoder::kFp8Inputs) return kFp8Rings;
    const int block_bytes = problem_.tiling.most * kSwizzleBytes;
    const int token_bytes = kBlocksPerStage<Decoder> * block_bytes;
    const int weights =
        std::min(Memory::kBytesForStages / (Memory::kBytesPerWeightStage + token_bytes),
                 kMostStages<Decoder>);
    // The scheduler rides on the tokens' ring. Deeper than that of the weights, it draws its
    // tickets too soon, which pays only where the consumers run out of step.
    const int room =
        (Memory::kBytesForStages - weights * Memory::kBytesPerWeightStage) / token_bytes;
    const bool in_step = panels_per_tile() == 1 || kIsDeep;
    return {weights, std::min({room, weights + (in_step ? 0 : 2), kMostStages<Decoder>}),
            block_bytes};
  }

  // DRAM is quickest with 48 to 64 KiB in flight for each multiprocessor. More scatters its
  // accesses. Where only some have a tile, they make up for the others.
  int stages_in_flight() const {
    const double tiles = routed_tiles() * ceil_div(problem_.routed.up.panels(), panels_per_tile());
    const double bytes =
        ((panels_per_tile() == 1 ? 48 : 36) << 10) * std::max(1.0, blocks_ / tiles);
    const bool is_memory_bound = rows_per_expert_ <= (Decoder::kScaleBytes ? 64 : 160);
    return is_memory_bound ? std::min<int>(bytes / Memory::kCodeBytes, rings().weight_stages)
                           : rings().weight_stages;
  }

  PhaseParameters phase(Phase phase) const {
    const GemmPair& pair = is_routed(phase) ? problem_.routed : problem_.shared;
    if (pair.experts == 0) return {};
    const Gemm& gemm = is_up(phase) ? pair.up : pair.down;
    const double rows = is_routed(phase) ? rows_per_expert_ : problem_.tiling.shared_rows;
    const int per_ticket = panels_per_tile() * (is_routed(phase) ? tiles_per_ticket(gemm) : 1);
    return {Loader<Decoder>::map(gemm.weights, pair.experts),
            gemm.source_rows ? RowMap() : RowMap(gemm.input, gemm.input_bytes()),
            RowMap(gemm.output, gemm.output.pitch),
            gemm,
            gemm.panels(),
            stages_of(gemm),
            per_ticket,
            ceil_div(gemm.panels(), per_ticket),
            raster_group(gemm, rows),
            round_up(gemm.panels(), Decoder::kFp8Inputs ? kConsumers : 1),
            weight_cache_hint(is_routed(phase) ? rows <= 0.75 * kMostRows<Decoder>
                                               : rows <= problem_.tiling.most)};
  }

 private:
  using Memory = SharedMemory<Decoder>;
  static constexpr bool kIsDeep = kBlocksPerStage<Decoder> > 1;

  static int stages_of(const Gemm& gemm) {
    return ceil_div(gemm.k_blocks(), kBlocksPerStage<Decoder>);
  }

  // An estimate.
  double routed_tiles() const {
    const double experts_hit = problem_.routed.experts * -std::expm1(-rows_per_expert_);
    return experts_hit * std::ceil(rows_per_expert_ / problem_.tiling.most);
  }

  // Drawing a ticket takes three trips to the L2, which a tile of a few stages cannot hide.
  int tiles_per_ticket(const Gemm& gemm) const {
    constexpr int kStagesPerTicket = 8, kTicketsPerBlock = 8;
    const int across = ceil_div(gemm.panels(), panels_per_tile());
    const double most = std::min<double>(kStagesPerTicket / stages_of(gemm),
                                         routed_tiles() * across / (kTicketsPerBlock * blocks_));
    return 1 << std::ilogb(std::max(1.0, most));
  }

  // Where an expert's matrix outgrows the L2, several of its row tiles should read it at one time.
  int raster_group(const Gemm& gemm, double rows_per_expert) const {
    const bool has_several_tiles = rows_per_expert > 0.75 * problem_.tiling.most;
    const bool is_large = gemm.weights.inputs * gemm.weights.outputs > (8 << 20);
    // FP8 tokens are so small that the L2 holds twice as many tiles of them.
    const int group = Decoder::kFp8Inputs && gemm.activates ? 16 : 8;
    return has_several_tiles && is_large ? group : 1;
  }

  // Weights that are read once should leave the L2 to the activations, if those fit.
  uint64_t weight_cache_hint(bool is_read_once) const {
    const Projection& down = problem_.routed.down.weights;
    const double activation_bytes =
        2 * rows_per_expert_ * problem_.routed.experts * (down.inputs + down.outputs);
    return uint64_t(is_read_once && activation_bytes <= (16 << 20)
                        ? cute::TMA::CacheHintSm90::EVICT_FIRST
                        : cute::TMA::CacheHintSm90::EVICT_NORMAL);
  }

  const GroupedProblem& problem_;
  int blocks_;
  double rows_per_expert_;
};

template <class Decoder>
void launch(const Gpu& gpu, const GroupedProblem& problem) {
  const Tuning<Decoder> tuning(gpu, problem);
  const Parameters p{{tuning.phase(kSharedUp), tuning.phase(kRoutedUp), tuning.phase(kSharedDown),
                      tuning.phase(kRoutedDown)},
                     kBlocksPerStage<Decoder> > 1 ? RowMap::zeros(problem.schedule) : RowMap(),
                     problem.schedule,
                     problem.tiling.shared_tiles(),
                     problem.output_overwrites_input,
                     tuning.panels_per_tile(),
                     tuning.stages_in_flight(),
                     tuning.rings()};
  gpu.launch(grouped_gemm_kernel<Decoder>, {gpu.multiprocessors(), kThreads, kSharedBytes}, p);
}

template <class Decoder>
GroupedKernel kernel() {
  return {Tuning<Decoder>::tile_rows, launch<Decoder>, kRowGranule<Decoder>};
}

}  // namespace moe::cuda::sm90::grouped
