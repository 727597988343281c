// One panel times a tile of 16-bit tokens: the weights are wgmma's M side and the tokens its N
// side.
#pragma once

#include "cuda/ffn/epilogue.cuh"
#include "cuda/hopper/output_slots.cuh"
#include "cuda/hopper/stage_reader.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace moe::cuda::hopper {

template <class Format>
class Panel {
 public:
  __device__ Panel(const PhaseParameters& phase, const Tile& tile, int team)
      : phase_(phase), product_(phase.product), tile_(tile), index_(tile.panel_of(team)) {}

  // `meanwhile` is called at moments when the warp would otherwise wait for the tensor cores.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply(StageReader<Format>& stages, Meanwhile meanwhile) {
    with_row_count<kRowGranule, kRows>(tile_.rows, [&](auto rows) {
      using Mma = Wgmma<T, rows.value>;
      for (auto& strip : sums_) Mma::pin(strip);
      const int count = weight_stages_of<Format>(product_);
      int turn = 0;
      // If the loop could run no times, ptxas would serialise every wgmma in it.
#pragma unroll 1
      do {
        const Stage<1> stage = stages.take();
        if constexpr (kIsPlain<Format>) {
          start_from_shared_memory<Mma>(stage, turn);
        } else {
          start_from_registers<Mma>(stage, turn, stages.token_block_bytes());
        }
        if (turn > 0) meanwhile();
        cute::warpgroup_wait<0>();
        stage.release();
      } while (++turn < count);
      for (auto& strip : sums_) Mma::pin(strip);
    });
  }

  __device__ __forceinline__ void store(OutputSlots<Format>& slots, const SharedMemory<Format>&) {
    scale_and_add_bias<Format, kRows>(product_, tile_.expert, index_, sums_);
    with_output(product_.epilogue, [&](auto output) {
#pragma unroll
      for (int row = 0; row < kRows; row += RowMap::kBoxRows) {
        if (row >= tile_.rows) break;
        store_rows<decltype(output)>(slots, row);
      }
    });
  }

 private:
  using T = typename Format::Element;
  static constexpr int kRows = kMostRows<Format>;
  // Each row count is a loop of its own. Where they are long, there are fewer.
  static constexpr int kRowGranule = kIsPlain<Format> ? kRowStep : 2 * kRowStep;
  static_assert(kRows % RowMap::kBoxRows == 0);

  template <class Mma>
  __device__ __forceinline__ void start_from_shared_memory(const Stage<1>& stage, int turn) {
    const Descriptor weights = describe(stage.strips), tokens = describe(stage.tokens[0]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kMmaSteps * kStrips; ++i) {
      const int step = i / kStrips, strip = i % kStrips;
      Mma::run(weights + (strip * kMmaSteps + step) * kStepAcrossRows,
               tokens + step * kStepAlongRows, sums_[strip], turn > 0 || step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // Each strip is expanded while the tensor cores work on the one before.
  template <class Mma>
  __device__ __forceinline__ void start_from_registers(const Stage<1>& stage, int turn,
                                                       int token_block_bytes) {
#pragma unroll
    for (int i = 0; i < kBlocksPerStage<Format> * kStrips; ++i) {
      const int block = i / kStrips, side = i % kStrips;
      const Descriptor tokens = describe(stage.tokens[0] + block * token_block_bytes);
      const Strip strip = strip_of<Format>(product_, tile_.expert, index_, side,
                                           turn * kBlocksPerStage<Format> + block);
      Fragments weights;
      Format::load(stage.strips + i * Format::kStripBytes, stage.scales + i * kScaleBytes, strip,
                   weights);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
        Mma::run(weights[step], tokens + step * kStepAlongRows, sums_[side],
                 turn > 0 || block > 0 || step > 0);
      }
      cute::warpgroup_commit_batch();
    }
  }

  // A box's height of rows. One stmatrix transposes two groups of 8, with two pieces each.
  template <class Output>
  __device__ __forceinline__ void store_rows(OutputSlots<Format>& slots, int first_row) const {
    constexpr int kStoresPerBox = RowMap::kBoxRows / (2 * kRowStep),
                  kStores = Output::kBoxes * kStoresPerBox;
    uint32_t pieces[kStores][4];
#pragma unroll
    for (int i = 0; i < kStores * 4; ++i) {
      const int store = i / 4, group = first_row / kRowStep + store % kStoresPerBox * 2 + i / 2 % 2;
      pieces[store][i % 4] = Output::template piece<T>(sums_, store / kStoresPerBox, group, i % 2);
    }
    const auto fill = [&](char* slot) {
      const int lane = lane_index();
      slot += swizzled(lane / 16 * kRowStep + lane % 8, Output::vector_of(lane / 8 % 2));
#pragma unroll
      for (int store = 0; store < kStores; ++store) {
        store_matrices<cute::SM90_U16x8_STSM_T>(pieces[store],
                                                slot + store * 2 * kRowStep * kSwizzleBytes);
      }
    };
    slots.template send<Output::kBoxes>(phase_, tile_, fill, [&](int box) {
      return BoxPlace{Output::box_column(index_, box), first_row};
    });
  }

  const PhaseParameters& phase_;
  const Product& product_;
  const Tile& tile_;
  int index_;
  Sums<kRows> sums_;
};

}  // namespace moe::cuda::hopper
