// One panel times a tile of 16-bit tokens: the main loop, then the epilogue.
#pragma once

#include "cuda/ffn/epilogue.cuh"
#include "cuda/ffn/sm90/grouped/consumer.cuh"
#include "cuda/ffn/sm90/wgmma.cuh"
#include "cuda/mma_sync.cuh"

namespace moe::cuda::sm90::grouped {

template <class Decoder>
class Panel : Assignment {
 public:
  __device__ Panel(Consumer<Decoder>& consumer, const PhaseParameters& phase, const Tile& tile,
                   Accumulators<kMostRows<Decoder>>& accumulators)
      : Assignment(phase, tile, tile.panel_of(consumer.index)),
        consumer_(consumer),
        accumulators_(accumulators) {}

  // `meanwhile` is called at moments when the warp would otherwise wait for the tensor cores.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply(Meanwhile meanwhile) {
    if constexpr (!kIsDense<Decoder>) {
      with_load<Decoder>(gemm_.weights,
                         [&](auto load) { multiply_from_registers(load, meanwhile); });
    } else if (is_k_major(gemm_.weights)) {
      multiply_from_shared_memory<gmma::Major::K>(meanwhile);
    } else {
      multiply_from_shared_memory<gmma::Major::MN>(meanwhile);
    }
  }

  __device__ __forceinline__ void store() {
    scale_and_add_bias<Decoder, kRows>(gemm_, tile_.expert, panel_, accumulators_);
    const Activation& activation = gemm_.activation;
    if (Decoder::kIsFloat16 && gemm_.row_scales) {
      // Past the tile's last row, there are other values that go unused.
      const float* scales = gemm_.row_scales + tile_.first_row + fresh_lane_index() % 4 * 2;
      store_values<kStrips>([&](int strip, int i) {
        return accumulators_[strip][i] * scales[i / 4 * kRowStep + i % 2];
      });
    } else if (!gemm_.activates) {
      store_values<kStrips>([&](int strip, int i) { return accumulators_[strip][i]; });
    } else if (is_plain_swiglu(activation)) {
      store_values<1>([&](int, int i) {
        return activate(formulas::Swiglu{}, activation, accumulators_[0][i], accumulators_[1][i]);
      });
    } else {
      store_any_activation();
    }
  }

 private:
  using T = typename Decoder::Element;
  static constexpr int kRows = kMostRows<Decoder>;
  static_assert(kRows % RowMap::kBoxRows == 0);

  // The main loop

  // issue(wgmma, stage, turn) starts a stage's products.
  template <class Meanwhile, class Issue>
  __device__ __forceinline__ void main_loop(Meanwhile meanwhile, Issue issue) {
    with_row_count<kRowGranule<Decoder>, kRows>(tile_.rows, [&](auto rows) {
      using Mma = Wgmma<T, rows.value>;
      for (auto& strip : accumulators_) Mma::pin(strip);
      const int stages = phase_.stages;
      int turn = 0;
      // If the loop could run no times, ptxas would serialise every wgmma in it.
#pragma unroll 1
      do {
        const Stage stage = consumer_.take_stage();
        issue(Mma{}, stage, turn);
        if (turn > 0) meanwhile();
        cute::warpgroup_wait<0>();
        stage.release();
      } while (++turn < stages);
      for (auto& strip : accumulators_) Mma::pin(strip);
    });
  }

  template <gmma::Major kMajor, class Meanwhile>
  __device__ __forceinline__ void multiply_from_shared_memory(Meanwhile meanwhile) {
    constexpr int kStep = kMajor == gmma::Major::K ? kStepAlongRows : kStepAcrossRows;
    main_loop(meanwhile, [&](auto mma, const Stage& stage, int turn) {
      const Descriptor weights = describe(stage.codes), tokens = describe(stage.tokens);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kMmaSteps * kStrips; ++i) {
        const int step = i / kStrips, strip = i % kStrips;
        mma.template run<kMajor>(
            weights + (strip * Decoder::kStripBytes / kVectorBytes + step * kStep),
            tokens + step * kStepAlongRows, accumulators_[strip], turn > 0 || step > 0);
      }
      cute::warpgroup_commit_batch();
    });
  }

  // Each strip is expanded while the tensor cores work on the one before.
  template <class Load, class Meanwhile>
  __device__ __forceinline__ void multiply_from_registers(Load load, Meanwhile meanwhile) {
    if constexpr (kBlocksPerStage<Decoder> > 1) {
      if (tile_.rows <= kRowStep) return multiply_on_mma_sync(load, meanwhile);
    }
    main_loop(meanwhile, [&](auto mma, const Stage& stage, int turn) {
#pragma unroll
      for (int i = 0; i < kBlocksPerStage<Decoder> * kStrips; ++i) {
        const Descriptor tokens = describe(tokens_of(stage, i / kStrips));
        Fragments weights;
        load(strip_of(stage, turn, i), weights);
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < kMmaSteps; ++step) {
          mma.run(weights[step], tokens + step * kStepAlongRows, accumulators_[i % kStrips],
                  turn > 0 || i >= kStrips || step > 0);
        }
        cute::warpgroup_commit_batch();
      }
    });
  }

  // For up to 8 rows, a warp does better on its own. The bits are the same.
  template <class Load, class Meanwhile>
  __device__ __forceinline__ void multiply_on_mma_sync(Load load, Meanwhile meanwhile) {
    float sums[kStrips][4] = {};
#pragma unroll 1
    for (int turn = 0; turn < phase_.stages; ++turn) {
      const Stage stage = consumer_.take_stage();
#pragma unroll
      for (int block = 0; block < kBlocksPerStage<Decoder>; ++block) {
        Fragments weights[kStrips];
#pragma unroll
        for (int i = 0; i < kStrips; ++i)
          load(strip_of(stage, turn, block * kStrips + i), weights[i]);
#pragma unroll
        for (int step = 0; step < kMmaSteps; step += 2) {
          uint32_t tokens[4];
          load_matrices(
              tokens_of(stage, block) + swizzled(lane_index() % 8, 2 * step + lane_index() / 8),
              tokens);
#pragma unroll
          for (int i = 0; i < 2 * kStrips; ++i)
            mma<T>(sums[i % 2], weights[i % 2][step + i / 2], tokens + i / 2 * 2);
        }
      }
      stage.release();
      if (turn == 1) meanwhile();
    }
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i) accumulators_[i % 2][i / 2] = sums[i % 2][i / 2];
  }

  __device__ const char* tokens_of(const Stage& stage, int block) const {
    return stage.tokens + block * consumer_.memory.token_block_bytes();
  }

  __device__ StagedStrip strip_of(const Stage& stage, int turn, int i) const {
    return {{gemm_.weights, tile_.expert, gemm_.strip_column(panel_, i % kStrips),
             turn * kBlocksPerStage<Decoder> + i / kStrips},
            stage.codes + i * Decoder::kStripBytes,
            stage.scales + i * Decoder::kScaleBytes};
  }

  // The epilogue

  // A box has 32 rows of a strip: for each 8 rows, a pair of them for each of a thread's columns.
  static constexpr int kGroups = RowMap::kBoxRows / kRowStep;
  using Boxes = uint32_t[kStrips][2 * kGroups];

  // Stores value_of(strip, i) in the place of each accumulator of the first kCount strips.
  template <int kCount, class ValueOf>
  __device__ __forceinline__ void store_values(ValueOf value_of) {
    const int place = place_in_box(false);
#pragma unroll
    for (int first_row = 0; first_row < kRows; first_row += RowMap::kBoxRows) {
      if (first_row >= tile_.rows) break;
      Boxes boxes = {};
#pragma unroll
      for (int i = 0; i < kCount * 2 * kGroups; ++i) {
        const int strip = i / (2 * kGroups), pair = i % (2 * kGroups),
                  at = first_row / 2 + 2 * pair;
        boxes[strip][pair] = pack<T>(value_of(strip, at), value_of(strip, at + 1));
      }
      store_boxes(boxes, kCount, first_row, place);
    }
  }

  // Unrolled, all the formulas would make the kernel three times as long. So this loops over 8 rows
  // at a time, through local memory.
  __device__ __forceinline__ void store_any_activation() {
    const bool is_interleaved = gemm_.activation.layout == GateLayout::kInterleaved;
#pragma unroll
    for (int first_row = 0; first_row < kRows; first_row += RowMap::kBoxRows) {
      if (first_row >= tile_.rows) break;
      Vector<float> values[kGroups][kStrips];
      Vector<uint32_t> pairs[kGroups];
#pragma unroll
      for (int i = 0; i < kGroups * kStrips * 4; ++i)
        values[i / 8][i / 4 % 2].at[i % 4] =
            accumulators_[i / 4 % 2][first_row / 2 + i / 8 * 4 + i % 4];
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        Vector<float> first = values[group][0], second = values[group][1];
        if (is_interleaved) separate_gate_and_up(first, second);
        activate_in_place(gemm_.activation, first, second);
        pairs[group] = {pack<T>(first.at[0], first.at[1]), pack<T>(first.at[2], first.at[3]),
                        pack<T>(second.at[0], second.at[1]), pack<T>(second.at[2], second.at[3])};
      }
      Boxes boxes;
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i)
        boxes[i / 2 % 2][i / 4 * 2 + i % 2] = pairs[i / 4].at[i % 4];
      store_boxes(boxes, gemm_.is_gated() ? 1 : kStrips, first_row, place_in_box(is_interleaved));
    }
  }

  // One stmatrix transposes 16 rows of this warp's two halves. This is the lane's address for it.
  __device__ __forceinline__ int place_in_box(bool is_interleaved) const {
    const int lane = fresh_lane_index(), half = lane / 8 % 2;
    return swizzled(lane / 16 * kRowStep + lane % 8,
                    is_interleaved ? 4 * half + consumer_.warp : 2 * consumer_.warp + half);
  }

  __device__ __forceinline__ void store_boxes(const Boxes& boxes, int count, int first_row,
                                              int place) {
    const auto fill = [&](char* buffer) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        if (i / 2 >= count) break;
        store_matrices<cute::SM90_U16x8_STSM_T>(boxes[i / 2] + i % 2 * 4,
                                                buffer + place + i * 2 * kRowStep * kSwizzleBytes);
      }
    };
    consumer_.store(phase_, tile_, count, fill, [&](int box) {
      return BoxPlace{(panel_ * count + box) * kStripColumns, first_row};
    });
  }

  // A warp's 16 columns of strip s alternate gate and up. Two exchanges bring the operands of its
  // c-th output to the lanes of column c, where they take the place of half s.
  static __device__ __forceinline__ void separate_gate_and_up(Vector<float>& first,
                                                              Vector<float>& second) {
    const int lane = fresh_lane_index();
    const bool holds_up = lane / 4 % 2, wants_high = lane >= 16;
    const int gate_lane = lane / 4 % 4 * 8 + lane % 4, up_lane = gate_lane + 4;
    const Vector<float> strips[] = {first, second};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = strips[i / 2].at[i % 2], high = strips[i / 2].at[i % 2 + 2];
      const float a =
          __shfl_sync(kAllLanes, holds_up ? high : low, wants_high ? up_lane : gate_lane);
      const float b =
          __shfl_sync(kAllLanes, holds_up ? low : high, wants_high ? gate_lane : up_lane);
      first.at[i] = wants_high ? b : a;
      second.at[i] = wants_high ? a : b;
    }
  }

  Consumer<Decoder>& consumer_;
  Accumulators<kRows>& accumulators_;
};

}  // namespace moe::cuda::sm90::grouped
