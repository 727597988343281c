// The product with quantised weights, which lie column by column. A vector runs down one column,
// so the weights are read in the order of their addresses, and its lanes are summed at the end.
#pragma once

#include "cpu/kernels/formats.h"
#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/tile.h"

namespace moe::cpu {
namespace {

constexpr int kBatchBytes = 384 << 10;  // of inputs, which every panel reads from the L2 cache

template <class Math, class Format>
class QuantizedProduct {
  using Scalar = typename Math::Scalar;
  using Operand = typename Math::Operand;
  static constexpr int kStepInputs = kLanes * Math::kDepth;
  static constexpr int kRunBytes = kRun * Format::kBits / 8 * kTileVectors;  // of a whole panel
  // Each sum takes two registers: one for the present group, one for the scaled earlier ones.
  static constexpr int kMostRows = ceil_div(kTileRows, 2);

  // Offsets into the scratch memory, after the kept panel.
  struct Layout {
    int64_t input_stride;  // with an extra line, to spread the rows over the cache's sets
    int batch_rows;        // as many as stay in the L2 cache
    size_t scales, inputs, end;

    Layout(int64_t depth, int rows) {
      input_stride = round_up(depth, kRun) + kCacheLine / sizeof(Scalar);
      const int64_t row_bytes = input_stride * sizeof(Scalar);
      batch_rows = min<int64_t>(rows, ceil_div(kBatchBytes, row_bytes * kMostRows) * kMostRows);
      scales = kTileVectors * row_bytes;
      inputs = scales + ceil_div(depth, kRun) * kColumnUnit * sizeof(float);
      end = inputs + batch_rows * row_bytes;
    }
  };

  // kTileVectors whole columns.
  struct Panel {
    const uint8_t* columns[kTileVectors];
    const float* scales;  // a row of kColumnUnit for each group
    int64_t depth;
    int64_t group_size;
    Operand* kept;
    uint8_t short_runs[kTileVectors]
                      [Format::kRunStride];  // each column's last, made whole with zeros
  };

 public:
  static size_t scratch_bytes(int64_t depth, int rows) { return Layout(depth, rows).end; }

  template <class T>
  static void multiply(const Product& product) {
    const int64_t depth = product.matrix.inputs;
    const Layout layout(depth, product.rows);
    auto* inputs = reinterpret_cast<Scalar*>(static_cast<char*>(product.scratch) + layout.inputs);
    for (int first = 0; first < product.rows; first += layout.batch_rows) {
      const int rows = min(product.rows - first, layout.batch_rows);
      for (int row = 0; row < rows; ++row) {
        Scalar* input = inputs + row * layout.input_stride;
        __builtin_memset(input + (depth - 1) / kRun * kRun, 0, kRun * sizeof(Scalar));
        Math::convert(static_cast<const T*>(product.inputs[first + row]), depth, input);
      }
      for (int half = 0; half < product.halves; ++half) {
        multiply_columns(product, layout, half, inputs, first, rows);
      }
    }
  }

 private:
  static void multiply_columns(const Product& product, const Layout& layout, int half,
                               const Scalar* inputs, int first_row, int rows) {
    const int64_t first_column = product.column_of(half, 0);
    const Projection& matrix = product.matrix;
    const int64_t depth = matrix.inputs, group_size = min(Format::group_size(matrix), depth);
    const uint8_t* weights = static_cast<const uint8_t*>(matrix.weight) +
                             product.expert * matrix.outputs * depth * Format::kBits / 8;
    auto* scales = reinterpret_cast<float*>(static_cast<char*>(product.scratch) + layout.scales);

    const uint8_t* start = weights + Format::column_offset(first_column, depth);
    const int64_t lead = depth / kRun * kRunBytes + kLeadBytes;
    Lookahead(start, lead, lead).fetch(lead);  // what no earlier panel can
    Panel panel{{}, scales, depth, group_size, static_cast<Operand*>(product.scratch), {}};
    for (int column = 0; column < product.columns; column += kTileVectors) {
      const int left = product.columns - column;
      if (column % kColumnUnit == 0) {
        Format::load_scales(product, first_column + column, min(left, kColumnUnit), scales);
      }
      panel.scales = scales + column % kColumnUnit;
      for (int v = 0; v < kTileVectors; ++v) {  // past the edge, the last column stands in
        panel.columns[v] =
            weights + Format::column_offset(first_column + column + min(v, left - 1), depth);
        if (Format::kHasShortRuns && depth % kRun) {
          __builtin_memcpy(panel.short_runs[v],
                           panel.columns[v] + depth / kRun * Format::kRunStride,
                           depth % kRun * Format::kBits / 8);
        }
        touch_page(panel.columns[v] + 4 * kLeadBytes);
      }
      for_each_tile<kMostRows>(rows, [&](int row, auto count, auto pass) MOE_INLINE_LAMBDA {
        multiply_tile<count, pass>(panel, inputs + row * layout.input_stride, layout.input_stride,
                                   product.sums_at(first_row + row, half, column));
      });
    }
  }

  template <int kRows, Pass kPass>
  MOE_INLINE static void multiply_tile(const Panel& panel, const Scalar* inputs,
                                       int64_t input_stride, float* sums) {
    Tile<Math, kRows, kPass> tile{panel.kept};
    const uint8_t* ahead = panel.columns[0] + panel.depth / kRun * kRunBytes + kLeadBytes;
    const float* scales = panel.scales;
    Floats totals[kRows][kTileVectors] = {};

    for (int64_t k = 0, group_end = panel.group_size; k < panel.depth; ahead += kRunBytes) {
      MOE_UNROLL
      for (int byte = 0; byte < kRunBytes; byte += kCacheLine) {
        if (kPass != Pass::kLater) __builtin_prefetch(ahead + byte);
      }
      multiply_run(tile, panel, k, inputs + k, input_stride);
      k += kRun;
      if (k < group_end) continue;
      tile.for_each_sum([&](Floats& sum, int row, int v) MOE_INLINE_LAMBDA {
        totals[row][v] = multiply_add(sum, splat(scales[v]), totals[row][v]);
        sum = Floats{};
      });
      scales += kColumnUnit;
      group_end = min(k + panel.group_size, panel.depth);
    }
    MOE_UNROLL
    for (int row = 0; row < kRows; ++row) store_totals(totals[row], sums + row * kColumnUnit);
  }

  template <class Tile>
  MOE_INLINE static void multiply_run(Tile& tile, const Panel& panel, int64_t k,
                                      const Scalar* inputs, int64_t input_stride) {
    const bool is_short = Format::kHasShortRuns && k + kRun > panel.depth;
    MOE_UNROLL
    for (int i = 0; i < kRun; i += kStepInputs) {
      const auto load_weights = [&](auto& weights) MOE_INLINE_LAMBDA {
        MOE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const uint8_t* run =
              is_short ? panel.short_runs[v] : panel.columns[v] + k * (Format::kRunStride / kRun);
          weights[v] = Format::template operand<Math>(run, i);
        }
      };
      tile.step(load_weights, [&](int row) MOE_INLINE_LAMBDA {
        return read<Operand>(inputs + row * input_stride + i);
      });
    }
  }

  // Each round adds neighbouring lanes, and packs the results of two vectors into one.
  MOE_INLINE static void store_totals(Floats (&sums)[kTileVectors], float* to) {
    MOE_UNROLL
    for (int round = 1; round < kLanes; round *= 2) {
      MOE_UNROLL
      for (int v = 0; v * 2 * round < kTileVectors; ++v) {
        const Floats low = sums[2 * v], high = round < kTileVectors ? sums[2 * v + 1] : low;
        sums[v] = even_lanes(low, high) + odd_lanes(low, high);
      }
    }
    const Floats packed = sums[0];
    __builtin_memcpy(to, &packed, kTileVectors * sizeof(float));
  }
};

}  // namespace
}  // namespace moe::cpu
