// NkKernel::kPacked for dense weights. A vector has a different column in each span.
//
//   for each panel of kLanes columns:  prefetch the next, during all that follows
//     for each slice of K:             the first rows pack it into the L1 cache as they multiply,
//                                      and the other rows read it there
#pragma once

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/span_kernel.h"

namespace moe::cpu {
namespace {

template <class T, class Math>
class DensePacked {
  using Operand = typename Math::Operand;
  using Depths = SpanDepths<T, Math>;
  using Inputs = typename Math::Scalar[Depths::kSlice];  // one row's to a slice
  static constexpr int kRows = kMostSpanOperands;
  static constexpr int kStepBytes = kLanes * Depths::kStep * sizeof(T);
  static constexpr int kVectorDepth = kSpans * Depths::kStep;

  // The inputs follow, as [slices, rows].
  struct Scratch {
    Operand packed[Depths::kSlice / Depths::kStep][kSpanLanes];
    T edge[kLanes][Depths::kSlice];
  };

  struct Slice {
    const T* weights;
    int64_t stride;
    int depth;
    bool is_first;
  };

 public:
  static size_t scratch_bytes(int64_t depth, int rows) {
    // A K block's ragged end is one more slice.
    const int64_t slices =
        min<int64_t>(ceil_div(depth, Depths::kSlice) * rows, kMaxPackedInputs / Depths::kSlice) +
        rows;
    return sizeof(Scratch) + slices * sizeof(Inputs);
  }

  static void multiply(const Gemm& gemm) {
    for (Interval block = gemm.block_after({}); block.count; block = gemm.block_after(block)) {
      multiply_block(gemm, block);
    }
  }

 private:
  // Here and below, `gemm` is passed by value so that no store can alias it.
  static void multiply_block(const Gemm gemm, Interval block) {
    Scratch& scratch = *static_cast<Scratch*>(gemm.scratch);
    Inputs* const all_inputs = reinterpret_cast<Inputs*>(&scratch + 1);
    pack_inputs(gemm, block, all_inputs);

    const int64_t stride = gemm.matrix.inputs;
    RowPrefetcher row_prefetcher = RowPrefetcher::of<T>(
        gemm, gemm.block_after(block), gemm.halves * ceil_div(gemm.columns, kLanes));
    for (int half = 0; half < gemm.halves; ++half) {
      for (int column = 0; column < gemm.columns; column += kLanes) {
        WeightPrefetcher prefetcher = next_panel(gemm, block, half, column + kLanes);
        prefetcher.spread<kCacheLine>(kStepBytes, ceil_div(gemm.rows, kRows));
        const T* weights = gemm.weight_at<T>(half, column, block.first);
        const Inputs* inputs = all_inputs;
        for (int k = 0; k < block.count; inputs += gemm.rows) {
          Slice slice{weights + k, stride, Depths::slice(block.count - k), block.first + k == 0};
          const bool fetches = k == 0;
          k += slice.depth;
          if (gemm.columns - column < kLanes || slice.depth < Depths::kLine) {
            slice = padded(slice, min(gemm.columns - column, kLanes), scratch);
          }
          float* accumulators = gemm.accumulators_at(0, half, column);
          multiply_rows<kRows, true>(slice, scratch, inputs, accumulators, prefetcher);
          if (fetches) row_prefetcher.fetch_slice(0, kRows);
          for_each_micro_tile<kRows>(kRows, gemm.rows, [&](int row, auto rows) MOE_INLINE_LAMBDA {
            if (fetches) row_prefetcher.fetch_slice(row, rows);
            multiply_rows<rows, false>(slice, scratch, inputs + row,
                                       accumulators + row * kColumnUnit, prefetcher);
          });
        }
        row_prefetcher.next_slice();
      }
    }
  }

  static void pack_inputs(const Gemm gemm, Interval block, Inputs* inputs) {
    for (int row = 0; row < gemm.rows; ++row) {
      const T* input = static_cast<const T*>(gemm.inputs[row]) + block.first;
      // Rows are scattered, so the hardware cannot see those that follow coming.
      const T* next = static_cast<const T*>(gemm.inputs[min(row + 2, gemm.rows - 1)]) + block.first;
      Inputs* to = inputs + row;
      for (int k = 0, depth; k < block.count; k += depth, to += gemm.rows) {
        depth = Depths::slice(block.count - k);
        for (int i = 0; i < depth; i += Depths::kLine) __builtin_prefetch(next + k + i);
        T edge[Depths::kLine];
        Math::convert(depth < Depths::kLine ? Depths::padded(input + k, depth, edge) : input + k,
                      max(depth, Depths::kLine), *to);
      }
    }
  }

  // For the panel that starts at `column`, or else the first of the next half or K block.
  MOE_INLINE static WeightPrefetcher next_panel(const Gemm& gemm, Interval block, int half,
                                                int column) {
    if (column >= gemm.columns) {
      column = 0;
      half = (half + 1) % gemm.halves;
      if (half == 0) block = gemm.block_after(block);
      if (block.count == 0) return {gemm.scratch, kCacheLine, 0};  // which stands still
    }
    return {gemm.weight_at<T>(half, column, block.first), block.count * int64_t{sizeof(T)},
            gemm.matrix.inputs * int64_t{sizeof(T)}};
  }

  // A copy of a slice on the matrix's edge, which zeros make whole.
  static Slice padded(Slice slice, int columns, Scratch& scratch) {
    const int depth = max(slice.depth, Depths::kLine);
    T* copy = scratch.edge[0];
    __builtin_memset(copy, 0, kLanes * depth * sizeof(T));
    for (int i = 0; i < columns; ++i) {
      __builtin_memcpy(copy + i * depth, slice.weights + i * slice.stride, slice.depth * sizeof(T));
    }
    return {copy, depth, depth, slice.is_first};
  }

  // Packs kSpans steps of one operand. Its columns are kSpanLanes apart, so that the kernel's sums
  // come out in order.
  MOE_INLINE static void pack(const T* weights, int64_t stride, Operand* to) {
    Words vectors[kSpans];
    MOE_UNROLL
    for (int s = 0; s < kSpans; ++s) {
      vectors[s] = in_register(Words(Math::load_operand(weights + s * kSpanLanes * stride)));
    }
    transpose_spans(vectors);
    MOE_UNROLL
    for (int s = 0; s < kSpans; ++s) to[s * kSpanLanes] = Operand(vectors[s]);
  }

  template <int kCount, bool kPacks>
  [[gnu::noinline]] static void multiply_rows(const Slice& slice, Scratch& scratch,
                                              const Inputs* inputs, float* accumulators,
                                              WeightPrefetcher& shared_prefetcher) {
    // Copies, which can stay in registers.
    WeightPrefetcher prefetcher = shared_prefetcher;
    const auto [weights, stride, depth, is_first] = slice;
    SpanKernel<Math, kCount> kernel;
    Operand* packed = scratch.packed[0];
    if constexpr (kPacks) {
      for (int w = 0; w < kSpanLanes; ++w) pack(weights + w * stride, stride, packed + w);
    }
    for (uint64_t k = 0; k < uint64_t(depth); k += Depths::kStep, packed += kSpanLanes) {
      prefetcher.step<kCacheLine>();
      // Packing runs a vector's depth ahead, and its shuffles take units that would be idle.
      if (const uint64_t ahead = (k / kVectorDepth + 1) * kVectorDepth;
          kPacks && ahead < uint64_t(depth)) {
        MOE_UNROLL
        for (int i = 0; i < kSpanLanes / kSpans; ++i) {
          const int w = k / Depths::kStep % kSpans + i * kSpans;
          pack(weights + w * stride + ahead, stride, scratch.packed[ahead / Depths::kStep] + w);
        }
      }
      kernel.step([&](int row) MOE_INLINE_LAMBDA { return Math::repeat_span(inputs[row] + k); },
                  [&](int w) MOE_INLINE_LAMBDA { return packed[w]; });
    }
    shared_prefetcher = prefetcher;
    MOE_UNROLL
    for (int row = 0; row < kCount; ++row) {
      float* to = accumulators + row * kColumnUnit;
      store(to, is_first ? kernel.sums(row) : load(to) + kernel.sums(row));
    }
  }
};

}  // namespace
}  // namespace moe::cpu
