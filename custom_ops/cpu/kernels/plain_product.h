// The product with unquantised weights, [K,N]. Each lane sums one column.
//
// The strip is read in slabs of a few rows, so that memory sees long runs, and a slab in panels of
// one tile's width. The next slab is fetched meanwhile.
#pragma once

#include "cpu/kernels/tile.h"

namespace moe::cpu {
namespace {

constexpr int kPanelColumns = kTileVectors * kLanes;
constexpr int kMaxSlabDepth = 128;
static_assert(kColumnUnit % kPanelColumns == 0);
constexpr int kDepthPerRow = 4;
constexpr int kMinDepth = 8;
constexpr int kFirstDepth = 32;
constexpr int kAhead = 1;

// Thin slabs stream best, but each one loads and stores all the sums, so depth grows with the rows.
MOE_INLINE int slab_depth(int rows) {
  int depth = kMinDepth;
  while (depth < rows * kDepthPerRow && depth < kMaxSlabDepth) depth *= 2;
  return depth;
}

template <class T>
class PlainProduct {
  using Math = MathFor<T>;
  using Scalar = typename Math::Scalar;
  using Operand = typename Math::Operand;
  static constexpr int kStepBytes = Math::kDepth * kPanelColumns * sizeof(T);

  struct Scratch {
    Operand kept[kMaxSlabDepth / Math::kDepth * kTileVectors];
    T padded_panel[kMaxSlabDepth][kPanelColumns];
    Scalar inputs[kMaxBlockRows][kMaxSlabDepth];
  };

  struct Panel {
    const T* weights;
    int64_t stride;
    int depth;
    bool starts_sums;
  };

 public:
  static size_t scratch_bytes(int64_t, int rows) {
    return offsetof(Scratch, inputs) + rows * sizeof(Scratch::inputs[0]);
  }

  template <class>
  static void multiply(const Product& product) {
    const int64_t inputs = product.matrix.inputs;
    const int depth = slab_depth(product.rows);
    // Nothing has fetched the first slab, so it is kept short.
    int64_t begin = 0, end = min<int64_t>(min<int>(depth, kFirstDepth), inputs);
    while (begin < inputs) {
      const int64_t next_end = min(end + depth, inputs);
      multiply_slab(product, begin, end - begin, next_end - end);
      begin = end;
      end = next_end;
    }
  }

 private:
  static void multiply_slab(const Product& product, int64_t first_input, int depth,
                            int next_depth) {
    Scratch& scratch = *static_cast<Scratch*>(product.scratch);
    for (int row = 0; row < product.rows; ++row) {
      const T* input = static_cast<const T*>(product.inputs[row]) + first_input;
      Math::convert(input, depth, scratch.inputs[row]);
    }

    const int64_t stride = product.matrix.outputs;
    const T* slab = static_cast<const T*>(product.matrix.weight) +
                    (product.expert * product.matrix.inputs + first_input) * stride;
    const int64_t run = product.columns * sizeof(T);
    Lookahead lookahead(
        uintptr_t(slab + product.first_column) + kAhead * depth * stride * sizeof(T), run,
        stride / product.halves * sizeof(T));
    lookahead.spread(next_depth * run, product.rows,
                     ceil_div(product.columns, kPanelColumns) * ceil_div(depth, Math::kDepth),
                     kStepBytes);

    const int sums_stride = product.sums_stride();
    int64_t warmed = 0;
    for (int half = 0; half < product.halves; ++half) {
      for (int column = 0; column < product.columns; column += kPanelColumns) {
        Panel panel{slab + product.column_of(half, column), stride, depth, first_input == 0};
        const int columns = min(product.columns - column, kPanelColumns);
        if (columns < kPanelColumns || depth % Math::kDepth) pad(panel, columns, scratch);
        float* sums = product.sums + half * product.half_stride() + column;
        for_each_tile(product.rows, [&](int row, auto rows, auto pass) MOE_INLINE_LAMBDA {
          if (pass != Pass::kOnly && warmed < next_depth) {
            for (int r = row; r < row + rows; ++r) {
              __builtin_prefetch(
                  static_cast<const T*>(product.inputs[r]) + first_input + depth + warmed, 0, 2);
            }
          }
          multiply_tile<rows, pass>(panel, scratch, row, sums + row * sums_stride, sums_stride,
                                    lookahead);
        });
        warmed += kCacheLine / sizeof(T);
      }
    }
  }

  // Replaces a panel on the matrix's edge with a copy that zeros make whole.
  static void pad(Panel& panel, int columns, Scratch& scratch) {
    __builtin_memset(scratch.padded_panel, 0,
                     round_up(panel.depth, Math::kDepth) * sizeof(scratch.padded_panel[0]));
    for (int k = 0; k < panel.depth; ++k) {
      __builtin_memcpy(scratch.padded_panel[k], panel.weights + k * panel.stride,
                       columns * sizeof(T));
    }
    panel.weights = reinterpret_cast<const T*>(scratch.padded_panel);
    panel.stride = kPanelColumns;
  }

  template <int kRows, Pass kPass>
  MOE_INLINE static void multiply_tile(const Panel panel, Scratch& scratch, int first_row,
                                       float* sums, int64_t sums_stride, Lookahead& lookahead) {
    Tile<Math, kRows, kPass> tile{scratch.kept};
    const auto for_each_sum = [&](auto visit) MOE_INLINE_LAMBDA {
      MOE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        MOE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          visit(tile.sums[row][v], sums + row * sums_stride + v * kLanes);
        }
      }
    };
    if (!panel.starts_sums)
      for_each_sum([](Floats& sum, float* at) MOE_INLINE_LAMBDA { sum = load(at); });
    const auto* inputs = scratch.inputs + first_row;
    for (int64_t k = 0; k < panel.depth; k += Math::kDepth) {
      lookahead.step<kPass, kStepBytes>();
      tile.step(
          [&](auto& weights) MOE_INLINE_LAMBDA {
            Math::load_columns(panel.weights + k * panel.stride, panel.stride, weights);
          },
          [&](int row) MOE_INLINE_LAMBDA { return Math::broadcast(inputs[row] + k); });
    }
    for_each_sum([](Floats& sum, float* at) MOE_INLINE_LAMBDA { store(at, sum); });
  }
};

}  // namespace
}  // namespace moe::cpu
