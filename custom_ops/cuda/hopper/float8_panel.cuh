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
  __device__ Float8Panel(const PhaseParameters& phase, const Tile& tile, int index)
      : phase_(phase), product_(phase.product), tile_(tile), index_(index) {}

  template <class Meanwhile>
  __device__ __forceinline__ void multiply(StageReader<Format>& stages, Meanwhile meanwhile) {
    with_row_count<kFloat8RowStep, kMostRows<Format>>(tile_.rows, [&](auto rows) {
      constexpr int kUsedParts = rows.value / kFloat8RowStep;
      stages.for_each_stage(product_, [&](int stage) {
        // Reads of shared memory queue behind the tensor cores' own, so these go first.
        float scales[kUsedParts][kStrips][2];
#pragma unroll
        for (int i = 0; i < kUsedParts * kStrips * 2; ++i) {
          const int part = i / 4, strip = i / 2 % 2, half = i % 2;
          scales[part][strip][half] =
              *reinterpret_cast<const float*>(stages.scales(strip)) *
              stages.token_scales()[part * kFloat8RowStep + fragment_column(half)];
        }
#pragma unroll
        for (int part = 0; part < kUsedParts; ++part) {
          float products[kSumsPerPart];
          start(stages, part, products);
          if (part == 0 && stage > 0) meanwhile();
          cute::warpgroup_wait<0>();
          Mma::pin(products);
#pragma unroll
          for (int i = 0; i < kSumsPerPart; ++i)
            sums_[part][i] += products[i] * scales[part][i / kSumsPerStrip][i / 2 % 2];
          Mma::pin(sums_[part]);
        }
      });
    });
  }

  __device__ __forceinline__ void store(OutputSlots<Format>& slots,
                                        const SharedMemory<Format>& memory, Member member) {
    if (product_.weights.bias) add_bias();
    if (product_.epilogue != Epilogue::kLinear) return store_activations(memory, member.team);
#pragma unroll
    for (int i = 0; i < kParts * kStrips; ++i) {
      const int part = i / kStrips, strip = i % kStrips;
      if (part * kFloat8RowStep >= tile_.rows) break;
      slots.template send<2>(
          phase_, tile_,
          [&](char* slot) {
            fill(slot, [&](int at) { return sums_[part][strip * kSumsPerStrip + at]; });
          },
          [&](int box) {
            return BoxPlace{product_.strip_column(index_, strip),
                            part * kFloat8RowStep + box * RowMap::kBoxRows};
          });
    }
  }

 private:
  using T = typename Format::Element;
  using Mma = Wgmma<cute::float_e4m3_t, kPanelColumns>;
  static constexpr int kParts = kMostRows<Format> / kFloat8RowStep;
  static constexpr int kSumsPerStrip = kStripColumns / 2, kSumsPerPart = kStrips * kSumsPerStrip;
  static_assert(kParts == kOutputSlots && kFloat8RowStep * kSwizzleBytes == kOutputSlotBytes);

  static __device__ __forceinline__ void start(const StageReader<Format>& stages, int part,
                                               float* products) {
    const uint64_t tokens = describe(stages.tokens() + part * kFloat8RowStep * kSwizzleBytes);
    const uint64_t weights = describe(stages.strip(0));
    Mma::pin(products);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step) {
      Mma::run(tokens + step * kStepAlongRows, weights + step * kStepAlongRows, products, step > 0);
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
  __device__ __forceinline__ void store_activations(const SharedMemory<Format>& memory,
                                                    int team) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part * kFloat8RowStep >= tile_.rows) break;
      fill(memory.output(team, part),
           [&](int at) { return swiglu(sums_[part][at], sums_[part][kSumsPerStrip + at]); });
    }
    const bool alone = tile_.panel_of(1 - team) < 0;
    const int threads = alone ? kPanelThreads : kTeams * kPanelThreads;
    const auto synchronize = [&] { __barrier_sync_count(alone ? 1 + team : 1 + kTeams, threads); };
    const int piece = lane_index() % kLanesPerFloat8Block, holder = piece / 4;
    synchronize();
#pragma unroll 2
    for (int turn = 0; turn < tile_.rows * kLanesPerFloat8Block; turn += threads) {
      const int row = (turn + (threadIdx.x & (threads - 1))) / kLanesPerFloat8Block;
      uint4 vectors[2] = {};
      for (int i = 0; i < 2 && !(alone && holder); ++i) {
        vectors[i] = *reinterpret_cast<const uint4*>(memory.output(alone ? team : holder, 0) +
                                                     swizzled(row, piece % 4 * 2 + i));
      }
      store_as_float8<T, 1>(vectors, product_.output, tile_.first_row + row, index_ / kTeams,
                            row < tile_.rows);
    }
    synchronize();
  }

  const PhaseParameters& phase_;
  const Product& product_;
  const Tile& tile_;
  int index_;
  // sums_[part][4*j + 2*half + i] is for row 64*part + fragment_column(half), column 8*j +
  // 2*(lane%4) + i.
  float sums_[kParts][kSumsPerPart] = {};
};

}  // namespace moe::cuda::hopper
