// Threads take the schedule's strips in order, and wait only for those that their own depends on.
#include "cpu/pipeline.h"

#include "cpu/blocking.h"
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
    sums_bytes_ =
        std::min<size_t>(round_up(widest, kColumnUnit) * block_rows * sizeof(float), kL2Bytes);
    thread_bytes_ = sums_bytes_ + kernels_.scratch_bytes(weights_, block_rows) + kThreadGap;
    const size_t activation_bytes = wave_rows * weights_.width() * size_of(weights_.dtype);
    scratch_ = allocate<char>(workspace, threads * thread_bytes_ + activation_bytes);
    activations_ = scratch_ + threads * thread_bytes_;
  }

  void run_wave(const std::vector<Strip>& strips) const {
    std::vector<std::atomic<bool>> done(strips.size());
    const auto wait = [&](Range range) {
      for (int64_t i = range.begin; i < range.end; ++i) wait_for(done[i]);
    };
    for_each_item(strips.size(), threads_, [&](int64_t index, int thread) {
      const Strip& strip = strips[index];
      wait(strip.producers);
      RowAddresses addresses;
      const Product product = product_of(strip, addresses, scratch_ + thread * thread_bytes_);
      kernels_.multiply(product);
      wait(strip.earlier);
      if (strip.is_down) {
        combine(strip, product);
      } else {
        kernels_.activate(product);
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

  Product product_of(const Strip& strip, RowAddresses& addresses, char* scratch) const {
    const int rows = strip.block.count, columns = strip.columns.end - strip.columns.begin;
    const bool to_partial_sums = strip.is_down && pipeline_.partial_sums;
    const DType result_dtype = to_partial_sums ? DType::kFloat32 : weights_.dtype;
    for (int r = 0; r < rows; ++r) {
      const int64_t at = use_of(strip.block.first + r).token * weights_.hidden();
      if (strip.is_down) {
        addresses.inputs[r] = activation(strip.wave_row + r, 0);
        addresses.results[r] = element(to_partial_sums ? pipeline_.partial_sums : pipeline_.output,
                                       result_dtype, at + strip.columns.begin);
      } else {
        addresses.inputs[r] = element(pipeline_.input, weights_.dtype, at);
        addresses.results[r] = activation(strip.wave_row + r, strip.columns.begin);
      }
    }
    // The gate's and the up's columns lie in two halves, or else they alternate.
    const int halves = !strip.is_down && weights_.activation.layout == GateLayout::kHalves ? 2 : 1;
    const int spread = strip.is_down ? 1 : weights_.activation.columns_per_feature() / halves;
    return {weights_,
            strip.is_down ? weights_.down : weights_.up_gate,
            strip.block.expert,
            rows,
            addresses.inputs,
            halves,
            spread * strip.columns.begin,
            spread * columns,
            Blocking{rows, size_of(weights_.dtype)}.slab_depth(halves * spread * columns),
            reinterpret_cast<float*>(scratch),
            scratch + sums_bytes_,
            addresses.results,
            columns * size_of(result_dtype)};
  }

  void combine(const Strip& strip, const Product& product) const {
    for (int r = 0; r < product.rows; ++r) {
      const RowUse use = use_of(strip.block.first + r);
      const int64_t at = use.token * weights_.hidden() + strip.columns.begin;
      const DType from = use.is_first ? weights_.dtype : DType::kFloat32;
      const DType to = use.is_last ? weights_.dtype : DType::kFloat32;
      const void* earlier = use.is_first ? pipeline_.addend : pipeline_.partial_sums;
      void* result = use.is_last ? pipeline_.output : pipeline_.partial_sums;
      kernels_.add_term(
          product, {r, use.weight, element(earlier, from, at), from, element(result, to, at), to});
    }
  }

  const Kernels& kernels_ = current_kernels();
  const Pipeline& pipeline_;
  const ExpertWeights& weights_;
  int threads_;
  size_t sums_bytes_;
  size_t thread_bytes_;
  char* scratch_;      // for each thread, its sums and then the kernels' scratch
  void* activations_;  // [rows of a wave, I]
};

}  // namespace

void run(const Pipeline& pipeline, Workspace& workspace) {
  const ExpertWeights& weights = pipeline.weights;
  const FormatInfo format = describe(weights.format);
  require(format.scales != ScaleLayout::kFixedGroups &&
              format.scales != ScaleLayout::kBlocksOrColumns && !weights.down.zero_point &&
              !(format.interleaved && (weights.hidden() | weights.width()) % kInterleavedRun),
          "these ", format.name, " weights run only on a GPU");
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
  for (size_t begin = 0, end = 0; begin < blocks.size(); begin = end) {
    for (int64_t room = wave_rows; end < blocks.size() && blocks[end].count <= room; ++end) {
      room -= blocks[end].count;
    }
    runner.run_wave(plan_wave(pipeline, &blocks[begin], end - begin, threads));
  }
}

}  // namespace moe::cpu
