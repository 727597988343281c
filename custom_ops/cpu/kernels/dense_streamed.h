// NkKernel::kStreamed for dense weights, which go from memory straight into the SpanKernel. A
// vector has a different row in each span, and one pass over the weights serves all rows.
//
// Memory gives its full rate to a few long streams, but not to neighbouring columns that are read
// side by side. So the tile's columns are cut into four ranges, and one of each is read at a time.
#pragma once

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/span_kernel.h"

namespace moe::cpu {
namespace {

template <class T, class Math>
class DenseStreamed {
  using Operand = typename Math::Operand;
  using Depths = SpanDepths<T, Math>;
  static constexpr int kStreams = kSpanLanes;
  static constexpr int kStreamLeadBytes = 2560;  // any more crowds the inputs out of the L1 cache

 public:
  static size_t scratch_bytes(int64_t depth, int rows) {
    return round_up(depth, Depths::kLine) * round_up(rows, kSpans) * sizeof(typename Math::Scalar);
  }

  static void multiply(const Gemm& gemm) {
    // Rows that fill no vector are repeated by the loads, so that they take less of the L1 cache.
    if constexpr (kSpans > 1) {
      if (gemm.rows <= kSpans / 2) {
        return with_constant<kSpans / 2>(gemm.rows, [&](auto rows) { multiply_rows<rows>(gemm); });
      }
    }
    with_constant<kMostSpanOperands>(ceil_div(gemm.rows, kSpans),
                                     [&](auto vectors) { multiply_rows<vectors * kSpans>(gemm); });
  }

 private:
  // Here and below, `gemm` is passed by value so that no store can alias it.
  template <int kRows>
  static void multiply_rows(const Gemm gemm) {
    constexpr int kVectors = ceil_div(kRows, kSpans);
    const int range = ceil_div(gemm.columns, kStreams * kLanes) * kLanes;
    const int64_t depth = gemm.matrix.inputs;
    for (int half = 0; half < gemm.halves; ++half) {
      const T* weights = gemm.weight_at<T>(half, 0, 0);
      // Past the edge, the last column stands in.
      const auto column_of = [&](int stream, int index) MOE_INLINE_LAMBDA {
        return weights + min(stream * range + index, gemm.columns - 1) * depth;
      };
      for (int at = 0; at < kStreamLeadBytes; at += kCacheLine) {
        for (int s = 0; s < kStreams; ++s) prefetch(column_of(s, 0), at);
      }
      if (half == 0) pack_inputs(gemm, kRows);
      for (int first = 0; first < range; first += kLanes) {
        Floats sums[kLanes][kVectors];
        if (gemm.columns - first < kLanes) __builtin_memset(sums, 0, sizeof sums);
        for (int i = 0; i < min(gemm.columns - first, kLanes); ++i) {
          const T* streams[kStreams];
          MOE_UNROLL
          for (int s = 0; s < kStreams; ++s) streams[s] = column_of(s, first + i);
          multiply_columns<kRows>(streams, depth, static_cast<Span*>(gemm.scratch), sums[i]);
        }
        for (int v = 0; v < kVectors; ++v) {
          Words by_row[kLanes];  // as [spans, streams]
          load_transposed<1, 0>(reinterpret_cast<const uint8_t*>(sums[0] + v), sizeof sums[0],
                                by_row);
          MOE_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            const int row = v * kSpans + i / kStreams;
            if (row >= gemm.rows) break;
            store(gemm.accumulators_at(row, half, i % kStreams * range + first), Floats(by_row[i]));
          }
        }
      }
    }
  }

  // As [steps, rows] spans. The last row stands in for those that fill up a vector.
  static void pack_inputs(const Gemm gemm, int rows) {
    const int depth = gemm.matrix.inputs;
    for (int row = 0; row < rows; ++row) {
      const T* input = static_cast<const T*>(gemm.inputs[min(row, gemm.rows - 1)]);
      const T* next = static_cast<const T*>(gemm.inputs[min(row + 1, gemm.rows - 1)]);
      Span* to = static_cast<Span*>(gemm.scratch) + row;
      for (int k = 0; k < depth; k += Depths::kLine) {
        __builtin_prefetch(next + k);
        T edge[Depths::kLine];
        const int left = depth - k;
        const T* line = left < Depths::kLine ? Depths::padded(input + k, left, edge) : input + k;
        MOE_UNROLL
        for (int i = 0; i < Depths::kLine; i += Depths::kStep, to += rows) {
          const Operand values = Math::repeat_span(line + i);
          *to = read<Span>(&values);
        }
      }
    }
  }

  template <int kRows, class Input>
  MOE_INLINE static Operand load_inputs(const Input* from) {
    if constexpr (kRows >= kSpans) {
      return read<Operand>(from);
    } else if constexpr (kRows == 1) {
      return Operand(load_span(from));
    } else {
      return Operand(load_twice(from));
    }
  }

  template <int kRows, int kVectors>
  MOE_INLINE static void multiply_columns(const T* (&streams)[kStreams], int depth,
                                          const Span* inputs, Floats (&sums)[kVectors]) {
    T edges[kStreams][Depths::kLine];
    for (int left = depth; left > 0;) {
      const int count = Depths::slice(left);
      if (__builtin_expect(count < Depths::kLine, false)) {
        MOE_UNROLL
        for (int s = 0; s < kStreams; ++s) streams[s] = Depths::padded(streams[s], count, edges[s]);
      }
      SpanKernel<Math, kVectors> kernel;
      int64_t k = 0;
      do {
        MOE_UNROLL
        for (const T* stream : streams) prefetch(stream + k, kStreamLeadBytes);
        MOE_UNROLL
        for (int i = 0; i < Depths::kLine; i += Depths::kStep, inputs += kRows) {
          kernel.step([&](int v)
                          MOE_INLINE_LAMBDA { return load_inputs<kRows>(inputs + v * kSpans); },
                      [&](int s) MOE_INLINE_LAMBDA { return Math::repeat_span(streams[s] + k); });
          k += Depths::kStep;
          asm("" : "+r"(k));  // or GCC gives each load a pointer of its own, and spills them
        }
      } while (k < count);
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = left == depth ? kernel.sums(v) : sums[v] + kernel.sums(v);
      }
      MOE_UNROLL
      for (const T*& stream : streams) stream += count;
      left -= count;
    }
  }
};

}  // namespace
}  // namespace moe::cpu
