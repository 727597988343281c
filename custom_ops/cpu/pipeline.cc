// Threads take the schedule's tiles in order, and wait only for those that their own depends on.
#include "cpu/pipeline.h"

#include "cpu/choice.h"
#include "cpu/memory.h"
#include "cpu/schedule.h"
#include "cpu/threads.h"

namespace moe::cpu {
namespace {

// Blocks run in waves whose activations stay in the last-level cache.
constexpr int kWaveBytes = 4 << 20;
// Keeps a core's prefetcher from taking lines of the next thread's scratch memory.
constexpr int kThreadGap = 32 << 10;

class Runner {
 public:
  Runner(const Pipeline& pipeline, int threads, int64_t block_rows, int64_t wave_rows,
         Workspace& workspace)
      : pipeline_(pipeline), weights_(pipeline.weights), threads_(threads) {
    const int64_t widest = std::max(weights_.hidden(), 2 * weights_.width()) + 2 * kColumnUnit;
    accumulator_bytes_ =
        std::min<size_t>(round_up(widest, kColumnUnit) * block_rows * sizeof(float), kL2Bytes);
    thread_bytes_ = accumulator_bytes_ +
                    kernels_.scratch_bytes(weights_, block_rows, accumulator_bytes_) + kThreadGap;
    const size_t activation_bytes = wave_rows * weights_.width() * size_of(weights_.dtype);
    scratch_ = allocate<char>(workspace, threads * thread_bytes_ + activation_bytes);
    activations_ = scratch_ + threads * thread_bytes_;
  }

  void run_wave(const std::vector<Tile>& tiles) const {
    std::vector<std::atomic<bool>> done(tiles.size());
    const auto wait = [&](Range range) {
      for (int64_t i = range.begin; i < range.end; ++i) wait_for(done[i]);
    };
    for_each_item(tiles.size(), threads_, [&](int64_t index, int thread) {
      const Tile& tile = tiles[index];
      wait(tile.producers);
      RowAddresses addresses;
      const Gemm gemm = gemm_of(tile, addresses, scratch_ + thread * thread_bytes_);
      kernels_.multiply(gemm);
      wait(tile.earlier);
      if (tile.is_down) {
        combine(tile, gemm);
      } else {
        kernels_.activate(gemm);
      }
      done[index].store(true, std::memory_order_release);
    });
  }

 private:
  struct RowAddresses {
    const void* inputs[kMaxBlockRows];
    void* results[kMaxBlockRows];
  };

  RowUse use_of(int64_t row) const {
    return pipeline_.uses ? pipeline_.uses[row] : RowUse{static_cast<int32_t>(row), 1, true, true};
  }

  void* activation(int64_t wave_row, int64_t column) const {
    return element(activations_, weights_.dtype, wave_row * weights_.width() + column);
  }

  Gemm gemm_of(const Tile& tile, RowAddresses& addresses, char* scratch) const {
    const int rows = tile.block.count, columns = tile.columns.end - tile.columns.begin;
    const bool to_partial_sums = tile.is_down && pipeline_.partial_sums;
    const DType result_dtype = to_partial_sums ? DType::kFloat32 : weights_.dtype;
    for (int r = 0; r < rows; ++r) {
      const int64_t at = use_of(tile.block.first + r).token * weights_.hidden();
      if (tile.is_down) {
        addresses.inputs[r] = activation(tile.wave_row + r, 0);
        addresses.results[r] = element(to_partial_sums ? pipeline_.partial_sums : pipeline_.output,
                                       result_dtype, at + tile.columns.begin);
      } else {
        addresses.inputs[r] = element(pipeline_.input, weights_.dtype, at);
        addresses.results[r] = activation(tile.wave_row + r, tile.columns.begin);
      }
    }
    // The gate's and the up's columns lie in two halves, or else they alternate.
    const int halves = !tile.is_down && weights_.activation.layout == GateLayout::kHalves ? 2 : 1;
    const int spread = tile.is_down ? 1 : weights_.activation.columns_per_feature() / halves;
    const Projection& matrix = tile.is_down ? weights_.down : weights_.up_gate;
    return {weights_,
            matrix,
            tile.block.expert,
            rows,
            addresses.inputs,
            halves,
            spread * tile.columns.begin,
            spread * columns,
            Blocking(weights_, matrix, rows).k_block(halves * spread * columns),
            reinterpret_cast<float*>(scratch),
            scratch + accumulator_bytes_,
            addresses.results,
            columns * size_of(result_dtype),
            pipeline_.batch_invariant};
  }

  void combine(const Tile& tile, const Gemm& gemm) const {
    for (int r = 0; r < gemm.rows; ++r) {
      const RowUse use = use_of(tile.block.first + r);
      const int64_t at = use.token * weights_.hidden() + tile.columns.begin;
      const DType from = use.is_first ? weights_.dtype : DType::kFloat32;
      const DType to = use.is_last ? weights_.dtype : DType::kFloat32;
      const void* earlier = use.is_first ? pipeline_.addend : pipeline_.partial_sums;
      void* result = use.is_last ? pipeline_.output : pipeline_.partial_sums;
      kernels_.add_term(
          gemm, {r, use.weight, element(earlier, from, at), from, element(result, to, at), to});
    }
  }

  const Kernels& kernels_ = choose_kernels();
  const Pipeline& pipeline_;
  const ExpertWeights& weights_;
  int threads_;
  size_t accumulator_bytes_;
  size_t thread_bytes_;
  char* scratch_;      // for each thread, its accumulators and then the kernels' scratch
  void* activations_;  // [rows of a wave, I]
};

}  // namespace

void run(const Pipeline& pipeline, Workspace& workspace) {
  const ExpertWeights& weights = pipeline.weights;
  const std::vector<RowSpan> blocks = cut_into_blocks(pipeline.spans);
  int64_t rows = 0, block_rows = 0;
  for (const RowSpan& block : blocks) {
    rows += block.count;
    block_rows = std::max(block_rows, block.count);
  }
  const int64_t activation_bytes = weights.width() * size_of(weights.dtype);
  const int64_t wave_rows = std::clamp<int64_t>(kWaveBytes / activation_bytes, block_rows, rows);
  const double expert_bytes = 3.0 * weights.hidden() * activation_bytes;
  const int threads = threads_for(expert_bytes * (blocks.size() + 1.0 * rows / kBalancedRows));

  const Runner runner(pipeline, threads, block_rows, wave_rows, workspace);
  record_gemms(weights, block_rows, pipeline.batch_invariant, threads);
  for (size_t begin = 0, end = 0; begin < blocks.size(); begin = end) {
    for (int64_t room = wave_rows; end < blocks.size() && blocks[end].count <= room; ++end) {
      room -= blocks[end].count;
    }
    runner.run_wave(plan_wave(pipeline, &blocks[begin], end - begin, threads));
  }
}

}  // namespace moe::cpu
