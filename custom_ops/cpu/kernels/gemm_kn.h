// The GEMM with dense weights that lie as [K,N].
//
// A tile's weights are read in K blocks of a few whole rows, so that memory sees long runs, and a K
// block in panels of the micro-kernel's width. The next K block is prefetched meanwhile.
#pragma once

#include "cpu/kernels/micro_kernel.h"
#include "cpu/kernels/prefetch.h"

namespace moe::cpu {
namespace {

template <class T, class Math>
class GemmKn {
  using Scalar = typename Math::Scalar;
  using Operand = typename Math::Operand;
  static constexpr int kPanelColumns = kMicroVectors * kLanes;
  static constexpr int kStepBytes = Math::kDepth * kPanelColumns * sizeof(T);

  struct Scratch {
    Operand packed[kMaxKnDepth / Math::kDepth * kMicroVectors];
    T padded_panel[kMaxKnDepth][kPanelColumns];
    Scalar inputs[kMaxBlockRows][kMaxKnDepth];
  };

  struct KBlock {
    int64_t first;  // of the K rows
    int depth;
    int next_depth;
  };

  // The first rows load a panel from the matrix. If more follow, they also pack the operands that
  // they made, and later rows read those from the L1 cache.
  enum class Pass { kOnly, kFirst, kLater };

  struct Panel {
    const T* weights;
    int64_t stride;
  };

 public:
  static size_t scratch_bytes(int64_t, int rows, size_t) {
    return offsetof(Scratch, inputs) + rows * sizeof(Scratch::inputs[0]);
  }

  static void multiply(const Gemm& gemm) {
    const int64_t inputs = gemm.matrix.inputs;
    const auto depth_at = [&](int64_t first) -> int {
      // Nothing has fetched the first K block, so it is kept short.
      return min<int64_t>(min(gemm.k_block, first ? kMaxKnDepth : 32), inputs - first);
    };
    for (int64_t first = 0; first < inputs; first += depth_at(first)) {
      multiply_block(gemm, {first, depth_at(first), depth_at(first + depth_at(first))});
    }
  }

 private:
  // `gemm` is passed by value so that no store can alias it.
  static void multiply_block(const Gemm gemm, const KBlock block) {
    Scratch& scratch = *static_cast<Scratch*>(gemm.scratch);
    for (int row = 0; row < gemm.rows; ++row) {
      const T* input = static_cast<const T*>(gemm.inputs[row]) + block.first;
      Math::convert(input, block.depth, scratch.inputs[row]);
    }

    const int64_t stride = gemm.matrix.outputs, run = gemm.columns * sizeof(T);
    const T* weights = static_cast<const T*>(gemm.matrix.weight) +
                       (gemm.expert * gemm.matrix.inputs + block.first) * stride;
    const int panels = ceil_div(gemm.columns, kPanelColumns);
    const int64_t end = block.first + block.depth;
    const int64_t run_stride = stride / gemm.halves * sizeof(T);
    // A small K block passes too quickly for the next alone to cover the memory's latency.
    const int lead = max<int>(block.depth, ceil_div(kLeadBytes + 1, run * gemm.halves));
    if (block.first == 0) {
      WeightPrefetcher(weights + gemm.first_column, run, run_stride)
          .fetch(lead * gemm.halves * run);
    }
    WeightPrefetcher prefetcher(weights + gemm.first_column + lead * stride, run, run_stride);
    const int64_t steps =
        ceil_div(gemm.rows, kMicroRows) * panels * ceil_div(block.depth, Math::kDepth);
    prefetcher.spread<kStepBytes>(block.next_depth * run, steps);
    RowPrefetcher row_prefetcher =
        RowPrefetcher::of<T>(gemm, {end, block.next_depth}, panels * gemm.halves);

    const auto multiply_panels = [&](int all_rows) MOE_INLINE_LAMBDA {
      for (int half = 0; half < gemm.halves; ++half) {
        for (int column = 0; column < gemm.columns; column += kPanelColumns) {
          Panel panel{weights + gemm.column_of(half, column), stride};
          const int columns = min(gemm.columns - column, kPanelColumns);
          if (columns < kPanelColumns || block.depth % Math::kDepth) {
            panel = padded(panel, block.depth, columns, scratch);
          }
          float* accumulators = gemm.accumulators_at(0, half, column);
          const auto run = [&](int row, auto rows, auto pass) MOE_INLINE_LAMBDA {
            if (pass != Pass::kOnly) row_prefetcher.fetch_slice(row, rows);
            multiply_rows<rows, pass>(block, panel, scratch, row, accumulators, prefetcher);
          };
          if (all_rows <= kMicroRows) {
            with_constant<kMicroRows>(all_rows, [&](auto rows) MOE_INLINE_LAMBDA {
              run(0, rows, kConstant<Pass::kOnly>);
            });
          } else {
            run(0, kConstant<kMicroRows>, kConstant<Pass::kFirst>);
            for_each_micro_tile<kMicroRows>(kMicroRows, all_rows,
                                            [&](int row, auto rows) MOE_INLINE_LAMBDA {
                                              run(row, rows, kConstant<Pass::kLater>);
                                            });
          }
          row_prefetcher.next_slice();
        }
      }
    };
    // For one or two rows, a narrow panel of a thin K block is so little work that choosing its
    // micro-kernel would cost as much. With a constant, the choice is made once.
    if constexpr (kPanelColumns < kColumnUnit) {
      if (gemm.rows <= 2) return with_constant<2>(gemm.rows, multiply_panels);
    }
    multiply_panels(gemm.rows);
  }

  // A copy of a panel on the matrix's edge, which zeros make whole.
  static Panel padded(Panel panel, int depth, int columns, Scratch& scratch) {
    auto& copy = scratch.padded_panel;
    __builtin_memset(copy, 0, round_up(depth, Math::kDepth) * sizeof(copy[0]));
    for (int k = 0; k < depth; ++k) {
      __builtin_memcpy(copy[k], panel.weights + k * panel.stride, columns * sizeof(T));
    }
    return {reinterpret_cast<const T*>(copy), kPanelColumns};
  }

  template <int kRows, Pass kPass>
  MOE_INLINE static void multiply_rows(KBlock block, Panel panel, Scratch& scratch, int first_row,
                                       float* panel_accumulators, WeightPrefetcher& prefetcher) {
    MicroKernel<Math, kRows, kMicroVectors> kernel;
    Operand* packed = scratch.packed;
    float* accumulators = panel_accumulators + first_row * kColumnUnit;
    const auto at = [=](int row, int v)
                        MOE_INLINE_LAMBDA { return accumulators + row * kColumnUnit + v * kLanes; };
    if (block.first > 0) {
      kernel.for_each_accumulator([&](Floats& sum, int row, int v)
                                      MOE_INLINE_LAMBDA { sum = load(at(row, v)); });
    }
    const auto* inputs = scratch.inputs + first_row;
    for (int64_t k = 0; k < block.depth; k += Math::kDepth) {
      prefetcher.step<kStepBytes>();
      Operand weights[kMicroVectors];
      if constexpr (kPass != Pass::kLater) {
        Math::load_columns(panel.weights + k * panel.stride, panel.stride, weights);
      }
      MOE_UNROLL
      for (Operand& weight : weights) {
        if constexpr (kPass == Pass::kFirst) *packed++ = weight;
        if constexpr (kPass == Pass::kLater) weight = *packed++;
      }
      kernel.step(weights, [&](int row) MOE_INLINE_LAMBDA { return inputs[row] + k; });
    }
    kernel.for_each_accumulator([&](Floats& sum, int row, int v)
                                    MOE_INLINE_LAMBDA { store(at(row, v), sum); });
  }
};

}  // namespace
}  // namespace moe::cpu
