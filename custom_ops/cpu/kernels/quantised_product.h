// The product with quantised weights, which lie column by column. A vector runs down one column,
// so the weights are read in the order of their addresses, and its lanes are summed at the end.
#pragma once

#include "cpu/kernels/formats.h"
#include "cpu/kernels/tile.h"

namespace moe::cpu {
namespace {

constexpr int kInputBytes = 384 << 10;
constexpr int kLead = 4096;

template <class Math, class Format>
class QuantisedProduct {
  using Scalar = typename Math::Scalar;
  using Operand = typename Math::Operand;
  static constexpr int kStepInputs = kLanes * Math::kDepth;
  static constexpr int kRunBytes = kRun * Format::kBits / 8 * kTileVectors;  // of a whole panel

  // Offsets into the scratch memory, after the kept panel.
  struct Layout {
    int64_t input_stride;  // with an extra line, to spread the rows over the cache's sets
    int batch_rows;        // as many as stay in the L2 cache
    size_t scales, inputs, end;

    Layout(int64_t depth, int rows) {
      input_stride = round_up(depth, kRun) + kCacheLine / sizeof(Scalar);
      const int64_t row_bytes = input_stride * sizeof(Scalar);
      batch_rows = min<int64_t>(rows, ceil_div(kInputBytes, row_bytes * kTileRows) * kTileRows);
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
        float* sums = product.sums + first * product.sums_stride() + half * product.half_stride();
        multiply_columns(product, layout, product.column_of(half, 0), inputs, rows, sums);
      }
    }
  }

 private:
  static void multiply_columns(const Product& product, const Layout& layout, int64_t first_column,
                               const Scalar* inputs, int rows, float* sums) {
    const Projection& matrix = product.matrix;
    const int64_t depth = matrix.inputs, group_size = Format::group_size(matrix);
    const uint8_t* weights = static_cast<const uint8_t*>(matrix.weight) +
                             product.expert * matrix.outputs * depth * Format::kBits / 8;
    auto* scales = reinterpret_cast<float*>(static_cast<char*>(product.scratch) + layout.scales);
    const int sums_stride = product.sums_stride();
    const int64_t runs = ceil_div(depth, kRun), panel_bytes = runs * kRunBytes;
    Lookahead lookahead(0, 0, 0);

    for (int column = 0; column < product.columns; column += kTileVectors) {
      const int left = product.columns - column;
      for (int64_t g = 0; column % kColumnUnit == 0 && g * group_size < depth; ++g) {
        Format::load_scales(product, g, first_column + column, min(left, kColumnUnit),
                            scales + g * kColumnUnit);
      }
      Panel panel{{},
                  scales + column % kColumnUnit,
                  depth,
                  group_size,
                  static_cast<Operand*>(product.scratch)};
      for (int v = 0; v < kTileVectors; ++v) {  // past the edge, the last column stands in
        panel.columns[v] =
            weights + Format::column_offset(first_column + column + min(v, left - 1), depth);
      }
      if (column % kColumnUnit == 0) {
        lookahead = Lookahead(uintptr_t(panel.columns[0]) + panel_bytes + kLead, INT64_MAX, 0);
        lookahead.spread(panel_bytes, rows, runs, kRunBytes);
      }
      for_each_tile(rows, [&](int row, auto count, auto pass) MOE_INLINE_LAMBDA {
        multiply_tile<count, pass>(panel, inputs + row * layout.input_stride, layout.input_stride,
                                   sums + row * sums_stride + column, sums_stride, lookahead);
      });
    }
  }

  template <int kRows, Pass kPass>
  MOE_INLINE static void multiply_tile(const Panel& panel, const Scalar* inputs,
                                       int64_t input_stride, float* sums, int64_t sums_stride,
                                       Lookahead& lookahead) {
    Tile<Math, kRows, kPass> tile{panel.kept};
    Dequantiser<Math, Format> dequantisers[kTileVectors];
    const uint8_t* columns[kTileVectors];
    uint8_t last_runs[kTileVectors][kRun];
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) columns[v] = panel.columns[v];

    const float* scales = panel.scales;
    for (int64_t k = 0; k < panel.depth; scales += kColumnUnit) {
      MOE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) dequantisers[v].set_scale(scales[v]);
      const int64_t end =
          kPass == Pass::kLater ? panel.depth : min(k + panel.group_size, panel.depth);
      for (; k < end; k += kRun) {
        if (Format::kRunStride == kRun && kPass != Pass::kLater &&
            __builtin_expect(k + kRun > end, false)) {
          MOE_UNROLL
          for (int v = 0; v < kTileVectors; ++v) {
            for (int i = 0; i < kRun; ++i) last_runs[v][i] = k + i < end ? columns[v][i] : 0;
            columns[v] = last_runs[v];
          }
        }
        lookahead.step<kPass, kRunBytes>();
        MOE_UNROLL
        for (int i = 0; i < kRun; i += kStepInputs) {
          tile.step(
              [&](auto& weights) MOE_INLINE_LAMBDA {
                MOE_UNROLL
                for (int v = 0; v < kTileVectors; ++v) {
                  weights[v] = dequantisers[v].operand(columns[v], i);
                }
              },
              [&](int row)
                  MOE_INLINE_LAMBDA { return read<Operand>(inputs + row * input_stride + k + i); });
        }
        MOE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) columns[v] += Format::kRunStride;
      }
    }
    MOE_UNROLL
    for (int row = 0; row < kRows; ++row) store_totals(tile.sums[row], sums + row * sums_stride);
  }

  // Each round adds neighbouring lanes, and packs the results of two vectors into one.
  MOE_INLINE static void store_totals(Floats (&sums)[kTileVectors], float* totals) {
    MOE_UNROLL
    for (int round = 1; round < kLanes; round *= 2) {
      MOE_UNROLL
      for (int v = 0; v * 2 * round < kTileVectors; ++v) {
        const Floats low = sums[2 * v], high = round < kTileVectors ? sums[2 * v + 1] : low;
        sums[v] = even_lanes(low, high) + odd_lanes(low, high);
      }
    }
    const Floats packed = sums[0];
    __builtin_memcpy(totals, &packed, kTileVectors * sizeof(float));
  }
};

}  // namespace
}  // namespace moe::cpu
