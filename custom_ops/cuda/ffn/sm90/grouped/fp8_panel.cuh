// One FP8 panel times a tile of FP8 tokens: the main loop, then the epilogue.
//
// Each stage has scales of its own, so its products are summed apart, then scaled and added in
// float32. Here the tokens are wgmma's M side: then a thread has two of their scales, not dozens.
#pragma once

#include "cuda/ffn/epilogue.cuh"
#include "cuda/ffn/fp8_rows.cuh"
#include "cuda/ffn/sm90/grouped/consumer.cuh"
#include "cuda/ffn/sm90/wgmma.cuh"

namespace moe::cuda::sm90::grouped {

template <class Decoder>
class Fp8Panel {
 public:
  __device__ Fp8Panel(Consumer<Decoder>& consumer, const PhaseParameters& phase, const Tile& tile,
                      Accumulators<kMostRows<Decoder>>& accumulators)
      : consumer_(consumer),
        phase_(phase),
        gemm_(phase.gemm),
        tile_(tile),
        index_(tile.panel_of(consumer.index)),
        is_split_(tile.panels[0] == tile.panels[1]),
        first_row_(is_split_ ? consumer.index * kFp8RowStep : 0),
        rows_(is_split_ ? min(tile.rows - first_row_, kFp8RowStep) : tile.rows),
        accumulators_(accumulators) {
#pragma unroll
    for (int i = 0; i < kParts * kPerPart; ++i) accumulators_[i / kPerPart][i % kPerPart] = 0.0f;
  }

  template <class Meanwhile>
  __device__ __forceinline__ void multiply(Meanwhile meanwhile) {
    const int stages = phase_.stages;
    // Through a shuffle, or the compiler would work it out again in every stage.
    const int my_row = __shfl_sync(kAllLanes, first_row_ + fragment_column(0), lane_index());
    with_row_count<kFp8RowStep, kMostRows<Decoder>>(rows_, [&](auto rows) {
#pragma unroll 1
      for (int turn = 0; turn < stages; ++turn) {
        add_stage<rows.value / kFp8RowStep>(consumer_.take_stage(), my_row, [&] {
          if (turn == 1) meanwhile();
        });
      }
    });
  }

  __device__ __forceinline__ void store() {
    if (gemm_.weights.bias) add_bias();
    if (gemm_.activates) return store_activations();
    if (Decoder::kIsFloat16 && gemm_.row_scales) scale_rows();
#pragma unroll
    for (int i = 0; i < kParts * kStrips; ++i) {
      const int part = i / kStrips, strip = i % kStrips;
      if (part * kFp8RowStep >= rows_) break;
      consumer_.store(
          phase_, tile_, 2,
          [&](char* buffer) {
            fill(buffer, [&](int at) { return accumulators_[part][strip * kPerStrip + at]; });
          },
          [&](int box) {
            return BoxPlace{gemm_.strip_column(index_, strip),
                            first_row_ + part * kFp8RowStep + box * RowMap::kBoxRows};
          });
    }
  }

 private:
  using T = typename Decoder::Element;
  using Mma = Wgmma<cute::float_e4m3_t, kPanelColumns>;
  static constexpr int kParts = kMostRows<Decoder> / kFp8RowStep;
  static constexpr int kPerStrip = kStripColumns / 2,
                       kPerPart = kStrips * kPerStrip;  // accumulators
  static_assert(kParts == kOutputBuffers && kFp8RowStep * kSwizzleBytes == kOutputBufferBytes);

  // The main loop

  // A consumer has no registers for two parts' products, so it multiplies and adds by turns. Every
  // other instruction here adds to the kernel's time.
  template <int kUsedParts, class Meanwhile>
  __device__ __forceinline__ void add_stage(const Stage& stage, int my_row, Meanwhile meanwhile) {
    // Reads of shared memory queue behind the tensor cores' own, so these go first.
    float scales[kUsedParts][kStrips][2];
#pragma unroll
    for (int i = 0; i < kUsedParts * kStrips * 2; ++i) {
      const int part = i / 4, strip = i / 2 % 2, half = i % 2;
      scales[part][strip][half] =
          *reinterpret_cast<const float*>(stage.scales + strip * Decoder::kScaleBytes) *
          stage.token_scales[part * kFp8RowStep + my_row + 8 * half];
    }
#pragma unroll
    for (int part = 0; part < kUsedParts; ++part) {
      float products[kPerPart];
      issue(stage, first_row_ + part * kFp8RowStep, products);
      if (part == 0) meanwhile();
      cute::warpgroup_wait<0>();
      if (part == kUsedParts - 1) stage.release();
      Mma::pin(products);
#pragma unroll
      for (int i = 0; i < kPerPart; ++i)
        accumulators_[part][i] += products[i] * scales[part][i / kPerStrip][i / 2 % 2];
      Mma::pin(accumulators_[part]);
    }
  }

  static __device__ __forceinline__ void issue(const Stage& stage, int row, float* products) {
    Mma::pin(products);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step) {
      const int along = step * kStepAlongRows;
      Mma::template run<gmma::Major::K>(
          describe(stage.tokens) + (row * (kSwizzleBytes / kVectorBytes) + along),
          describe(stage.codes) + along, products, step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // The epilogue

  __device__ __forceinline__ void add_bias() {
    const int columns = gemm_.weights.outputs;
    const T* bias = static_cast<const T*>(gemm_.weights.bias) + int64_t{tile_.expert} * columns;
#pragma unroll
    for (int i = 0; i < kPerPart; ++i) {
      const int column = gemm_.strip_column(index_, i / kPerStrip) + i % kPerStrip / 4 * 8 +
                         lane_index() % 4 * 2 + i % 2;
      for (auto& part : accumulators_) part[i] += float(bias[min(column, columns - 1)]);
    }
  }

  __device__ __forceinline__ void scale_rows() {
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const int part = i / 2, half = i % 2,
                row = first_row_ + part * kFp8RowStep + fragment_column(half);
      const float scale = gemm_.row_scales[tile_.first_row + min(row, tile_.rows - 1)];
#pragma unroll
      for (int j = 0; j < kPerPart / 2; ++j)
        accumulators_[part][j / 2 * 4 + 2 * half + j % 2] *= scale;
    }
  }

  // Writes 64 rows of one strip.
  template <class ValueAt>
  static __device__ __forceinline__ void fill(char* buffer, ValueAt value_at) {
#pragma unroll
    for (int first = 0; first < kPerStrip; first += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = pack<T>(value_at(first + 2 * i), value_at(first + 2 * i + 1));
      const int row = 16 * warp_of_group() + lane_index() % 16;
      store_matrices<cute::SM90_U32x4_STSM_N>(
          pairs, buffer + swizzled(row, first / 4 + lane_index() / 16));
    }
  }

  __device__ __forceinline__ void fill_with_activations(char* buffer,
                                                        const float (&part)[kPerPart]) const {
    const Activation& activation = gemm_.activation;
    if (is_plain_swiglu(activation))
      return fill(buffer, [&](int i) {
        return activate(formulas::Swiglu{}, activation, part[i], part[kPerStrip + i]);
      });
    Vector<float> groups[kStrips][kPerStrip / 4];
#pragma unroll
    for (int i = 0; i < kPerPart; ++i) groups[i / kPerStrip][i % kPerStrip / 4].at[i % 4] = part[i];
#pragma unroll 1
    for (int i = 0; i < kPerStrip / 4; ++i) {
      Vector<float> gates = groups[0][i], ups = groups[1][i];
      activate_in_place(activation, gates, ups);
      groups[0][i] = gates;
    }
    fill(buffer, [&](int i) { return groups[0][i / 4].at[i % 4]; });
  }

  // The two consumers' activations are one block of scales, so they round them together. These
  // tiles all come before any that TMA stores, so the buffers are free.
  __device__ __forceinline__ void store_activations() {
    const auto& memory = consumer_.memory;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part * kFp8RowStep >= rows_) break;
      fill_with_activations(
          is_split_ ? memory.output(0, consumer_.index) : memory.output(consumer_.index, part),
          accumulators_[part]);
    }
    synchronize_both_warpgroups();
    // All turns side by side, since each is one long chain of latencies.
    constexpr int kRowsPerTurn = kConsumers * kWarpgroupThreads / kLanesPerFp8Block;
    constexpr int kTurns = kMostRows<Decoder> / kRowsPerTurn;
    const int row = threadIdx.x / kLanesPerFp8Block;
    const int lane = threadIdx.x % kLanesPerFp8Block, holder = lane / 4;
    uint4 vectors[kTurns][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kTurns; ++i) {
      if (is_split_ && holder) break;
      vectors[i / 2][i % 2] = *reinterpret_cast<const uint4*>(
          memory.output(holder, 0) + swizzled(i / 2 * kRowsPerTurn + row, lane % 4 * 2 + i % 2));
    }
    Fp8Piece pieces[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) pieces[turn] = Fp8Piece::round<T>(vectors[turn]);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * kRowsPerTurn + row >= tile_.rows) break;
      pieces[turn].store(gemm_.output, tile_.first_row + turn * kRowsPerTurn + row,
                         index_ / kConsumers);
    }
    synchronize_both_warpgroups();
  }

  Consumer<Decoder>& consumer_;
  const PhaseParameters& phase_;
  const Gemm& gemm_;
  const Tile& tile_;
  int index_;
  bool is_split_;  // then each consumer takes one part of the rows
  int first_row_;
  int rows_;
  // [part][4*j + 2*half + i] is for row 64*part + fragment_column(half), column 8*j + 2*(lane%4) +
  // i.
  float (&accumulators_)[kParts][kPerPart];
};

}  // namespace moe::cuda::sm90::grouped
