// One FP8 panel times a tile of FP8 tokens, for SwiGLU.
//
// Each stage has scales of its own, so its products are summed apart, then scaled and added in
// float32. Here the tokens are wgmma's M side: then a thread has two of their scales, not dozens.
#pragma once

#include "cuda/ffn/activation.cuh"
#include "cuda/ffn/float8_rows.cuh"
#include "cuda/hopper/output_slots.cuh"
#include "cuda/hopper/stage_reader.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace moe::cuda::hopper {

template <class Format>
class Float8Panel {
 public:
  __device__ Float8Panel(const PhaseParameters& phase, const Tile& tile, int team)
      : phase_(phase),
        product_(phase.product),
        tile_(tile),
        team_(team),
        index_(tile.panel_of(team)),
        is_shared_(tile.panels[0] == tile.panels[1]),
        first_row_(is_shared_ ? team * kFloat8RowStep : 0),
        rows_(is_shared_ ? min(tile.rows - first_row_, kFloat8RowStep) : tile.rows) {}

  template <class Meanwhile>
  __device__ __forceinline__ void multiply(StageReader<Format>& stages, Meanwhile meanwhile) {
    const int count = weight_stages_of<Format>(product_), residuals = product_.input.residuals;
    // Through a shuffle, or the compiler would work it out again in every stage.
    const int my_row = __shfl_sync(kAllLanes, first_row_ + fragment_column(0), lane_index());
    with_row_count<kFloat8RowStep, kMostRows<Format>>(rows_, [&](auto rows) {
      constexpr int kUsedParts = rows.value / kFloat8RowStep;
      int turn = 0;
      const auto in_second_turn = [&] {
        if (turn == 1) meanwhile();
      };
#pragma unroll 1
      for (; turn < residuals; ++turn)
        add<kUsedParts>(stages.template take<2>(), my_row, in_second_turn);
#pragma unroll 1
      for (; turn < count; ++turn)
        add<kUsedParts>(stages.template take<1>(), my_row, in_second_turn);
    });
  }

  __device__ __forceinline__ void store(OutputSlots<Format>& slots,
                                        const SharedMemory<Format>& memory) {
    if (product_.weights.bias) add_bias();
    if (product_.epilogue != Epilogue::kLinear) return store_activations(memory);
#pragma unroll
    for (int i = 0; i < kParts * kStrips; ++i) {
      const int part = i / kStrips, strip = i % kStrips;
      if (part * kFloat8RowStep >= rows_) break;
      slots.template send<2>(
          phase_, tile_,
          [&](char* slot) {
            fill(slot, [&](int at) { return sums_[part][strip * kSumsPerStrip + at]; });
          },
          [&](int box) {
            return BoxPlace{product_.strip_column(index_, strip),
                            first_row_ + part * kFloat8RowStep + box * RowMap::kBoxRows};
          });
    }
  }

 private:
  using T = typename Format::Element;
  using Mma = Wgmma<cute::float_e4m3_t, kPanelColumns>;
  static constexpr int kParts = kMostRows<Format> / kFloat8RowStep;
  static constexpr int kSumsPerStrip = kStripColumns / 2, kSumsPerPart = kStrips * kSumsPerStrip;
  static_assert(kParts == kOutputSlots && kFloat8RowStep * kSwizzleBytes == kOutputSlotBytes);

  // A team has no registers for two parts' products, so it multiplies and adds by turns. Every
  // other instruction here adds to the kernel's time.
  template <int kUsedParts, int kTerms, class Meanwhile>
  __device__ __forceinline__ void add(const Stage<kTerms>& stage, int my_row, Meanwhile meanwhile) {
    // Reads of shared memory queue behind the tensor cores' own, so these go first.
    float scales[kUsedParts][kStrips][2];
#pragma unroll
    for (int i = 0; i < kUsedParts * kStrips * 2; ++i) {
      const int part = i / 4, strip = i / 2 % 2, half = i % 2;
      scales[part][strip][half] =
          *reinterpret_cast<const float*>(stage.scales + strip * kScaleBytes) *
          stage.token_scales[part * kFloat8RowStep + my_row + 8 * half];
    }
#pragma unroll
    for (int part = 0; part < kUsedParts; ++part) {
      float products[kSumsPerPart];
      start(stage, first_row_ + part * kFloat8RowStep, products);
      if (part == 0) meanwhile();
      cute::warpgroup_wait<0>();
      if (part == kUsedParts - 1) stage.release();
      Mma::pin(products);
#pragma unroll
      for (int i = 0; i < kSumsPerPart; ++i)
        sums_[part][i] += products[i] * scales[part][i / kSumsPerStrip][i / 2 % 2];
      Mma::pin(sums_[part]);
    }
  }

  template <int kTerms>
  static __device__ __forceinline__ void start(const Stage<kTerms>& stage, int row,
                                               float* products) {
    Mma::pin(products);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kTerms * kMmaSteps; ++i) {
      const int along = i % kMmaSteps * kStepAlongRows;
      Mma::run(
          describe(stage.tokens[i / kMmaSteps]) + (row * (kSwizzleBytes / kVectorBytes) + along),
          describe(stage.strips) + along, products, i > 0);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void add_bias() {
    const int columns = product_.weights.outputs;
    const T* bias = static_cast<const T*>(product_.weights.bias) + int64_t{tile_.expert} * columns;
#pragma unroll
    for (int i = 0; i < kSumsPerPart; ++i) {
      const int column = product_.strip_column(index_, i / kSumsPerStrip) +
                         i % kSumsPerStrip / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      for (auto& part : sums_) part[i] += float(bias[min(column, columns - 1)]);
    }
  }

  // Writes 64 rows of 64 columns. value_at(i) is this thread's i-th of them, in the order of its
  // sums.
  template <class ValueAt>
  static __device__ __forceinline__ void fill(char* slot, ValueAt value_at) {
#pragma unroll
    for (int first = 0; first < kSumsPerStrip; first += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = pack<T>(value_at(first + 2 * i), value_at(first + 2 * i + 1));
      const int row = 16 * warp_of_panel() + lane_index() % 16;
      store_matrices<cute::SM90_U32x4_STSM_N>(pairs,
                                              slot + swizzled(row, first / 4 + lane_index() / 16));
    }
  }

  // The two teams' activations are one block of scales, so they quantise them together. These tiles
  // all come before any that TMA stores, so both slots are free.
  __device__ __forceinline__ void store_activations(const SharedMemory<Format>& memory) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part * kFloat8RowStep >= rows_) break;
      fill(is_shared_ ? memory.output(0, team_) : memory.output(team_, part),
           [&](int at) { return swiglu(sums_[part][at], sums_[part][kSumsPerStrip + at]); });
    }
    synchronize_teams();
    // All turns side by side, since each is one long chain of latencies.
    constexpr int kRowsPerTurn = kTeams * kPanelThreads / kLanesPerFloat8Block;
    constexpr int kTurns = kMostRows<Format> / kRowsPerTurn;
    const int row = threadIdx.x / kLanesPerFloat8Block;
    const int lane = threadIdx.x % kLanesPerFloat8Block, holder = lane / 4;
    uint4 vectors[kTurns][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kTurns; ++i) {
      if (is_shared_ && holder) break;
      vectors[i / 2][i % 2] = *reinterpret_cast<const uint4*>(
          memory.output(holder, 0) + swizzled(i / 2 * kRowsPerTurn + row, lane % 4 * 2 + i % 2));
    }
    Float8Piece pieces[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      pieces[turn] = Float8Piece::round<T>(vectors[turn], false);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * kRowsPerTurn + row >= tile_.rows) break;
      pieces[turn].store(product_.output, tile_.first_row + turn * kRowsPerTurn + row,
                         index_ / kTeams);
    }
    synchronize_teams();
  }

  const PhaseParameters& phase_;
  const Product& product_;
  const Tile& tile_;
  int team_;
  int index_;
  bool is_shared_;  // then each team takes one part of the rows
  int first_row_;
  int rows_;
  // sums_[part][4*j + 2*half + i] is for row 64*part + fragment_column(half), column 8*j +
  // 2*(lane%4) + i.
  float sums_[kParts][kSumsPerPart] = {};
};

}  // namespace moe::cuda::hopper
