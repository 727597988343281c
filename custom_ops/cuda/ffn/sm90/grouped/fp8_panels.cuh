// FP8 tokens times a tile's FP8 panels: the main loop, then the epilogue.
//
// Each stage has scales of its own, so its products are summed apart, then scaled and added in
// float32. Here the tokens are wgmma's M side, and each consumer takes 64 of them through both
// panels. So a thread has two of their scales, not dozens, and four lanes hold all the activations
// that are rounded together. If a tile has no more than 64 rows, the consumers take a panel each.
#pragma once

#include "cuda/ffn/epilogue.cuh"
#include "cuda/ffn/fp8_rows.cuh"
#include "cuda/ffn/sm90/grouped/consumer.cuh"
#include "cuda/ffn/sm90/wgmma.cuh"

namespace moe::cuda::sm90::grouped {

template <class Decoder>
class Fp8Panels : Assignment {
 public:
  __device__ Fp8Panels(Consumer<Decoder>& consumer, const PhaseParameters& phase, const Tile& tile,
                       Accumulators<kMostRows<Decoder>>& accumulators)
      : Assignment(phase, tile, tile.panel_of(tile.rows > kFp8RowStep ? 0 : consumer.index)),
        consumer_(consumer),
        accumulators_(accumulators) {}

  template <class Meanwhile>
  __device__ __forceinline__ void multiply(Meanwhile meanwhile) {
#pragma unroll
    for (int i = 0; i < kTileStrips * kPerStrip; ++i) strip(i / kPerStrip)[i % kPerStrip] = 0.0f;
    has_both_panels() ? main_loop<2>(meanwhile) : main_loop<1>(meanwhile);
  }

  __device__ __forceinline__ void store() {
    if (!divides_rows() && is_lone() && consumer_.index > 0) return;
    if (gemm_.weights.bias) add_bias();
    if (gemm_.activates) {
      activate_panel(0);
      if (has_both_panels()) activate_panel(1);
      if (!divides_rows() && !is_lone()) hand_over_activations();
      if (divides_rows() || consumer_.index == 0) store_rounded();
      return;
    }
    if (Decoder::kIsFloat16 && gemm_.row_scales) scale_rows();
#pragma unroll
    for (int i = 0; i < kTileStrips; ++i) {
      if (i == kStrips && !has_both_panels()) break;
      store_strip(i);
    }
  }

 private:
  using T = typename Decoder::Element;
  using Mma = Wgmma<cute::float_e4m3_t, kPanelColumns>;
  static constexpr int kPerStrip = kStripColumns / 2;  // accumulators
  static_assert(kFp8RowStep * kSwizzleBytes == kOutputBufferBytes);

  __device__ bool divides_rows() const { return tile_.rows > kFp8RowStep; }
  __device__ bool is_lone() const { return tile_.panels[0] == tile_.panels[1]; }
  __device__ bool has_both_panels() const { return divides_rows() && !is_lone(); }
  __device__ int first_row() const { return divides_rows() ? consumer_.index * kFp8RowStep : 0; }
  __device__ int row_of(int half) const {
    return first_row() + 16 * consumer_.warp + 8 * half + fresh_lane_index() / 4;
  }
  __device__ int column_of(int i) const {
    return gemm_.strip_column(panel_ + i / kStrips, i % kStrips);
  }
  // [4*j + 2*half + i] is for row_of(half), and column 8*j + 2*(lane%4) + i.
  __device__ __forceinline__ float* strip(int i) const {
    return accumulators_[i / kStrips] + i % kStrips * kPerStrip;
  }

  // The main loop

  struct Operands {
    int stage;
    Descriptor tokens, weights;
  };

  // A consumer has no registers for two panels' products, so it multiplies and scales by turns,
  // while the other does the opposite. Scaling takes nearly as long as multiplying, so all else is
  // done while the tensor cores work.
  template <int kPanels, class Meanwhile>
  __device__ __forceinline__ void main_loop(Meanwhile meanwhile) {
    const int first_panel = kPanels == 1 ? panel_ - tile_.panels[0] : 0;
    // Through a shuffle, or the compiler would work it out again in every stage.
    const int my_row = __shfl_sync(kAllLanes, row_of(0), fresh_lane_index());
    Vector<float, kPanels * kStrips> strip_scales;
    float row_scales[2];
    const auto take_stage = [&] {
      const auto& memory = consumer_.memory;
      const int stage = consumer_.take_fp8_stage();
      const Fp8StageScales& scales = *memory.fp8_scales(stage);
      strip_scales = reinterpret_cast<const decltype(strip_scales)*>(&scales.strips)[first_panel];
      for (int half = 0; half < 2; ++half) row_scales[half] = scales.rows[my_row + 8 * half];
      return Operands{stage, describe(memory.tokens(stage) + first_row() * kSwizzleBytes),
                      describe(memory.codes(first_panel, stage))};
    };

    Operands next = take_stage();
    int turn = 0;
#pragma unroll 1
    do {
      const Operands operands = next;
      ++turn;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool is_last = panel == kPanels - 1;
        float products[kStrips * kPerStrip], scales[kStrips][2];
        issue(operands, panel, products);
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i)
          scales[i / 2][i % 2] = strip_scales.at[panel * kStrips + i / 2] * row_scales[i % 2];
        // A report holds up its consumer, so the two take different turns.
        if (panel == 0 && turn == 2 + consumer_.index) meanwhile();
        if (is_last && turn < phase_.stages) next = take_stage();
        cute::warpgroup_wait<0>();
        if (is_last) consumer_.release_fp8_stage(operands.stage);
        Mma::pin(products);
#pragma unroll
        for (int i = 0; i < kStrips * kPerStrip; ++i)
          accumulators_[panel][i] += products[i] * scales[i / kPerStrip][i / 2 % 2];
        Mma::pin(accumulators_[panel]);
      }
    } while (turn < phase_.stages);
  }

  static __device__ __forceinline__ void issue(const Operands& operands, int panel,
                                               float* products) {
    const Descriptor weights =
        operands.weights + panel * (Loader<Decoder>::kCodeBytes / kVectorBytes);
    Mma::pin(products);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step)
      Mma::template run<gmma::Major::K>(operands.tokens + step * kStepAlongRows,
                                        weights + step * kStepAlongRows, products, step > 0);
    cute::warpgroup_commit_batch();
  }

  // The epilogue

  __device__ __forceinline__ void add_bias() {
    const int columns = gemm_.weights.outputs, pair = fresh_lane_index() % 4 * 2;
    const T* bias = static_cast<const T*>(gemm_.weights.bias) + int64_t{tile_.expert} * columns;
#pragma unroll
    for (int i = 0; i < kTileStrips; ++i) {
      if (i == kStrips && !has_both_panels()) break;
#pragma unroll
      for (int j = 0; j < kPerStrip; ++j)
        strip(i)[j] += float(bias[min(column_of(i) + j / 4 * 8 + pair + j % 2, columns - 1)]);
    }
  }

  __device__ __forceinline__ void scale_rows() {
    const float* scales = gemm_.row_scales + tile_.first_row;
    const float mine[] = {scales[min(row_of(0), tile_.rows - 1)],
                          scales[min(row_of(1), tile_.rows - 1)]};
#pragma unroll
    for (int i = 0; i < kTileStrips * kPerStrip; ++i)
      strip(i / kPerStrip)[i % kPerStrip] *= mine[i / 2 % 2];
  }

  // `column` counts pairs of bytes.
  template <class Fill>
  __device__ __forceinline__ void store_buffer(int column, Fill fill) {
    consumer_.store(phase_, tile_, 2, fill, [&](int box) {
      return BoxPlace{column, first_row() + box * RowMap::kBoxRows};
    });
  }

  __device__ __forceinline__ void store_strip(int i) {
    const int lane = fresh_lane_index();
    const int place = swizzled(16 * consumer_.warp + lane % 16, lane / 16);
    uint32_t pairs[kPerStrip / 2];
#pragma unroll
    for (int j = 0; j < kPerStrip / 2; ++j)
      pairs[j] = pack<T>(strip(i)[2 * j], strip(i)[2 * j + 1]);
    store_buffer((panel_ * kStrips + i) * kStripColumns, [&](char* buffer) {
#pragma unroll
      for (int j = 0; j < kPerStrip / 8; ++j)
        store_matrices<cute::SM90_U32x4_STSM_N>(pairs + 4 * j,
                                                buffer + (place ^ 2 * j * kVectorBytes));
    });
  }

  // The results take the place of the gates.
  __device__ __forceinline__ void activate_panel(int panel) {
    const Activation& activation = gemm_.activation;
    float *gates = strip(panel * kStrips), *ups = strip(panel * kStrips + 1);
    if (is_plain_swiglu(activation)) {
#pragma unroll
      for (int i = 0; i < kPerStrip; ++i)
        gates[i] = activate(formulas::Swiglu{}, activation, gates[i], ups[i]);
      return;
    }
    // A loop through local memory keeps the code of the other formulas short.
    Vector<float> groups[kPerStrip / 4][kStrips];
#pragma unroll
    for (int i = 0; i < kPerStrip; ++i)
      groups[i / 4][0].at[i % 4] = gates[i], groups[i / 4][1].at[i % 4] = ups[i];
#pragma unroll 1
    for (auto& group : groups) {
      Vector<float> first = group[0], second = group[1];
      activate_in_place(activation, first, second);
      group[0] = first;
    }
#pragma unroll
    for (int i = 0; i < kPerStrip; ++i) gates[i] = groups[i / 4][0].at[i % 4];
  }

  // From the second consumer to the first, which then has those of both panels. They pass through
  // the second's output buffers.
  __device__ __forceinline__ void hand_over_activations() {
    static_assert(kWarpgroupThreads * kPerStrip * sizeof(float) <=
                  kOutputBuffers * kOutputBufferBytes);
    float* mine = reinterpret_cast<float*>(consumer_.memory.output(1, 0)) + consumer_.warp * kWarp +
                  fresh_lane_index();
    if (consumer_.index == 1 && consumer_.leads()) cute::tma_store_wait<0>();
    synchronize_both_warpgroups();
    if (consumer_.index == 1) {
#pragma unroll
      for (int i = 0; i < kPerStrip; ++i) mine[i * kWarpgroupThreads] = strip(0)[i];
    }
    synchronize_both_warpgroups();
#pragma unroll
    for (int i = 0; i < kPerStrip; ++i) strip(kStrips)[i] = mine[i * kWarpgroupThreads];
    synchronize_both_warpgroups();
  }

  // A row's activations in the two panels are one block of scales.
  __device__ __forceinline__ void store_rounded() {
    constexpr int kPairs = kFloat8Block / 8;  // that a thread has of a row
    const int lane = fresh_lane_index(), block = panel_ / kConsumers;
    uint16_t codes[2][kPairs];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto pair = [&](int j) { return strip(j / 8 * kStrips) + j % 8 * 4 + 2 * half; };
      float largest = 0.0f;
#pragma unroll
      for (int j = 0; j < kPairs; ++j)
        largest = fmaxf(largest, fmaxf(fabsf(pair(j)[0]), fabsf(pair(j)[1])));
      const Fp8Scale scale = Fp8Scale::of_lanes<4>(largest);
#pragma unroll
      for (int j = 0; j < kPairs; ++j) codes[half][j] = scale.round(pair(j)[0], pair(j)[1]);
      if (lane % 4 == 0 && row_of(half) < tile_.rows)
        gemm_.output.fp8_scale(tile_.first_row + row_of(half), block) = scale.value();
    }
    const int place = swizzled(16 * consumer_.warp + lane / 4, 0) + lane % 4 * 2;
    store_buffer(block * kFloat8Block / 2, [&](char* buffer) {
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        const int half = i % 2, j = i / 2;
        char* to = buffer + (place ^ j / 2 * kVectorBytes) + j % 2 * 8 + half * 8 * kSwizzleBytes;
        *reinterpret_cast<uint16_t*>(to) = codes[half][j];
      }
    });
  }

  Consumer<Decoder>& consumer_;
  Accumulators<kMostRows<Decoder>>& accumulators_;
};

}  // namespace moe::cuda::sm90::grouped
