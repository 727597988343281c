// The product with unquantised weights, [K,N]. Each lane sums one column.
//
// The strip is read in slabs of a few rows, so that memory sees long runs, and a slab in panels of
// one tile's width. The next slab is fetched meanwhile.
#pragma once

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/tile.h"

namespace moe::cpu {
namespace {

constexpr int kPanelColumns = kTileVectors * kLanes;
static_assert(kColumnUnit % kPanelColumns == 0);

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

  struct Slab {
    int64_t first;  // of the K rows
    int depth;
    int next_depth;
  };

  struct Panel {
    const T* weights;
    int64_t stride;
  };

 public:
  static size_t scratch_bytes(int64_t, int rows) {
    return offsetof(Scratch, inputs) + rows * sizeof(Scratch::inputs[0]);
  }

  template <class>
  static void multiply(const Product& product) {
    const int64_t inputs = product.matrix.inputs;
    const auto depth_at = [&](int64_t first) -> int {
      // Nothing has fetched the first slab, so it is kept short.
      return min<int64_t>(min(product.slab_depth, first ? kMaxSlabDepth : 32), inputs - first);
    };
    for (int64_t first = 0; first < inputs; first += depth_at(first)) {
      multiply_slab(product, {first, depth_at(first), depth_at(first + depth_at(first))});
    }
  }

 private:
  // The product is a copy that no store can alias.
  static void multiply_slab(const Product product, const Slab slab) {
    Scratch& scratch = *static_cast<Scratch*>(product.scratch);
    for (int row = 0; row < product.rows; ++row) {
      const T* input = static_cast<const T*>(product.inputs[row]) + slab.first;
      Math::convert(input, slab.depth, scratch.inputs[row]);
    }

    const int64_t stride = product.matrix.outputs, run = product.columns * sizeof(T);
    const T* weights = static_cast<const T*>(product.matrix.weight) +
                       (product.expert * product.matrix.inputs + slab.first) * stride;
    const int panels = ceil_div(product.columns, kPanelColumns);
    const int64_t end = slab.first + slab.depth;
    const int64_t run_stride = stride / product.halves * sizeof(T);
    // A small slab passes too quickly for the next alone to cover the memory's latency.
    const int lead = max<int>(slab.depth, ceil_div(kLeadBytes + 1, run * product.halves));
    if (slab.first == 0) {
      Lookahead(weights + product.first_column, run, run_stride).fetch(lead * product.halves * run);
    }
    Lookahead lookahead(weights + product.first_column + lead * stride, run, run_stride);
    const int64_t steps =
        ceil_div(product.rows, kTileRows) * panels * ceil_div(slab.depth, Math::kDepth);
    lookahead.spread<kStepBytes>(slab.next_depth * run, steps);
    // The rows' inputs to the next slab are needed next, or after the last one their results.
    const int slices = panels * product.halves;
    RowFetcher row_fetcher =
        slab.next_depth ? RowFetcher(product.inputs, end * sizeof(T), slab.next_depth * sizeof(T),
                                     slices, false)
                        : RowFetcher(product.results, 0, product.result_bytes, slices, true);

    for (int half = 0; half < product.halves; ++half) {
      for (int column = 0; column < product.columns; column += kPanelColumns) {
        Panel panel{weights + product.column_of(half, column), stride};
        const int columns = min(product.columns - column, kPanelColumns);
        if (columns < kPanelColumns || slab.depth % Math::kDepth) {
          panel = padded(panel, slab.depth, columns, scratch);
        }
        float* sums = product.sums_at(0, half, column);
        for_each_tile<kTileRows>(
            product.rows, [&](int row, auto rows, auto pass) MOE_INLINE_LAMBDA {
              if (pass != Pass::kOnly) row_fetcher.fetch_slice(row, rows);
              multiply_tile<rows, pass>(slab, panel, scratch, row, sums, lookahead);
            });
        row_fetcher.next_slice();
      }
    }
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
  MOE_INLINE static void multiply_tile(Slab slab, Panel panel, Scratch& scratch, int first_row,
                                       float* panel_sums, Lookahead& lookahead) {
    Tile<Math, kRows, kPass> tile{scratch.kept};
    float* sums = panel_sums + first_row * kColumnUnit;
    const auto at = [=](int row, int v)
                        MOE_INLINE_LAMBDA { return sums + row * kColumnUnit + v * kLanes; };
    if (slab.first > 0) {
      tile.for_each_sum([&](Floats& sum, int row, int v)
                            MOE_INLINE_LAMBDA { sum = load(at(row, v)); });
    }
    const auto* inputs = scratch.inputs + first_row;
    for (int64_t k = 0; k < slab.depth; k += Math::kDepth) {
      lookahead.step<kStepBytes>();
      tile.step(
          [&](auto& columns) MOE_INLINE_LAMBDA {
            Math::load_columns(panel.weights + k * panel.stride, panel.stride, columns);
          },
          [&](int row) MOE_INLINE_LAMBDA { return Math::broadcast(inputs[row] + k); });
    }
    tile.for_each_sum([&](Floats& sum, int row, int v)
                          MOE_INLINE_LAMBDA { store(at(row, v), sum); });
  }
};

}  // namespace
}  // namespace moe::cpu
