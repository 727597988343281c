// The GEMM with quantised weights, which lie as [N,K].
//
//   for each K block:             pack the inputs
//     for each panel of columns:  run the chosen kernel, which prefetches the next panel
#pragma once

#include "cpu/kernels/nk_gemv.h"
#include "cpu/kernels/nk_transposed.h"

namespace moe::cpu {
namespace {

template <class Decoder, class Math>
class GemmNk {
  using Gemv = NkGemv<Decoder, Math>;
  using Transposed = NkTransposed<Decoder, Math>;
  using Inputs = PackedInputs<Math>;
  static constexpr int kSlice = kSliceDepth<Math>;
  static constexpr int kGemvRows = most_gemv_rows(kIsa, Math::kArithmetic, Decoder::kBits);
  static constexpr int kStreamedRows = most_streamed_rows(kIsa, Math::kArithmetic);

  // Offsets into the scratch memory, which starts with the kernel's own.
  struct Layout {
    size_t scales, inputs, end;

    Layout(int64_t matrix_depth, int rows) {
      const int64_t depth = round_up(min<int64_t>(matrix_depth, kMaxNkDepth), kSlice);
      scales = round_up(max(sizeof(typename Transposed::PackedSlice),
                            Gemv::scratch_bytes(depth, min(rows, kGemvRows))),
                        kCacheLine);
      inputs = scales + depth / kLeastGroupSize<Decoder> * sizeof(ScaleRow);
      end = inputs + min<int64_t>(depth * rows, kMaxPackedInputs) / kSlice * sizeof(Inputs);
    }
  };

 public:
  static size_t scratch_bytes(int64_t depth, int rows) { return Layout(depth, rows).end; }

  // With Int16Math, adds up each row's votes from quantize().
  template <class T>
  static void multiply(const Gemm& gemm, double* votes) {
    const Layout layout(gemm.matrix.inputs, gemm.rows);
    char* scratch = static_cast<char*>(gemm.scratch);
    auto* inputs = reinterpret_cast<Inputs*>(scratch + layout.inputs);
    for (Interval block = gemm.block_after({}); block.count; block = gemm.block_after(block)) {
      if (block.first == 0) prefetcher_at(gemm, block, gemm.first_column, 0).fetch(kLeadBytes);
      pack_inputs<T>(gemm, block, inputs, votes);
      multiply_block(gemm, block, inputs, reinterpret_cast<ScaleRow*>(scratch + layout.scales));
    }
  }

 private:
  static void multiply_block(const Gemm& gemm, Interval block, const Inputs* inputs,
                             ScaleRow* scales) {
    const auto run = [&](int columns, auto kernel) {
      for_each_panel(gemm, block, scales, columns, kernel);
    };
    switch (choose_nk_kernel(kIsa, Math::kArithmetic, Decoder::kBits, gemm.rows,
                             gemm.batch_invariant)) {
      case NkKernel::kGemv: {
        auto* steps = static_cast<typename Gemv::Step*>(gemm.scratch);
        Gemv::permute_inputs(inputs, gemm.rows, block.count, steps);
        return run(kColumnUnit, [&](const Panel& panel, const WeightPrefetcher&) {
          with_constant<kGemvRows>(gemm.rows,
                                   [&](auto rows) { Gemv::template multiply<rows>(panel, steps); });
        });
      }
      case NkKernel::kStreamed:
        return run(Transposed::kStreamedColumns,
                   [&](const Panel& panel, const WeightPrefetcher& next) {
                     with_constant<kStreamedRows>(gemm.rows, [&](auto rows) {
                       Transposed::template multiply_streamed<rows>(panel, inputs, next);
                     });
                   });
      case NkKernel::kPacked:
        return run(Transposed::kPackedColumns,
                   [&](const Panel& panel, const WeightPrefetcher& next) {
                     auto& packed = *static_cast<typename Transposed::PackedSlice*>(gemm.scratch);
                     Transposed::multiply_packed(panel, inputs, gemm.rows, packed, next);
                   });
    }
  }

  // Here and below, `gemm` is passed by value so that no store can alias it.
  template <class Kernel>
  static void for_each_panel(const Gemm gemm, Interval block, ScaleRow* scales, int width,
                             Kernel kernel) {
    const int shift = group_shift(gemm.matrix), segment = segment_depth(gemm.matrix);
    const int64_t stride = column_bytes(gemm.matrix.inputs);
    for (int half = 0; half < gemm.halves; ++half) {
      for (int column = 0; column < gemm.columns; column += width) {
        const int64_t first = gemm.column_of(half, column);
        const int left = gemm.columns - column;
        float* accumulators = gemm.accumulators_at(0, half, column);
        if (column % kColumnUnit == 0) {
          if (block.first == 0)
            __builtin_memset(accumulators, 0, gemm.rows * kColumnUnit * sizeof(float));
          const Interval groups{block.first >> shift, ((block.count - 1) >> shift) + 1};
          Decoder::load_scales(gemm, groups, {first, min(left, kColumnUnit)}, scales);
          const int filled = ((stored_depth<Decoder>(block.count) - 1) >> shift) + 1;
          for (int g = groups.count; g < filled; ++g)
            __builtin_memset(scales + g, 0, sizeof *scales);
        }
        kernel({weight_at(gemm, first, block.first), stride, left, block.count, accumulators,
                reinterpret_cast<float*>(scales) + column % kColumnUnit, shift, segment},
               prefetcher_for(gemm, block, half, column + width));
      }
    }
  }

  template <class T>
  static void pack_inputs(const Gemm gemm, Interval block, Inputs* inputs,
                          [[maybe_unused]] double* votes) {
    for (int row = 0; row < gemm.rows; ++row) {
      for (int k = 0; k < block.count; k += kSlice) {
        const T* from = static_cast<const T*>(gemm.inputs[row]) + block.first + k;
        const int depth = min(kSlice, block.count - k);
        if (row + 1 <
            gemm.rows) {  // rows are scattered, so the hardware cannot see the next coming
          const T* next = static_cast<const T*>(gemm.inputs[row + 1]) + block.first + k;
          for (int i = 0; i < depth; i += kCacheLine / sizeof(T)) __builtin_prefetch(next + i);
        }
        Inputs& to = inputs[k / kSlice * gemm.rows + row];
        if constexpr (kIsInteger<Math>) {
          if (depth % kInterleavedRun) to = {};
          // Only an offset ties a group of inputs to one segment.
          const int size = Decoder::kZeroPoint ? segment_depth(gemm.matrix) : Math::kMaxGroupSize;
          for (int i = 0; i < depth; i += size) {
            Int16Math::Group* records = to.groups + i / kInputsPerRecord;
            votes[row] += Math::quantize(from + i, min(size, depth - i), Decoder::kZeroPoint,
                                         to.values + i, *records);
            for (int r = 1; r < size / kInputsPerRecord; ++r) records[r] = {records->scale, 0};
          }
        } else {
          if (depth < kSlice) to = {};
          Math::convert(from, depth, to.values);
        }
      }
    }
  }

  MOE_INLINE static int group_shift(const Projection& matrix) {
    constexpr int kOneGroup = 30;
    const int64_t size = Decoder::group_size(matrix);
    return size < matrix.inputs ? __builtin_ctzll(size) : kOneGroup;
  }

  MOE_INLINE static int segment_depth(const Projection& matrix) {
    return min(1 << group_shift(matrix), kIsInteger<Math> ? Int16Math::kMaxGroupSize : kSlice);
  }

  MOE_INLINE static int64_t column_bytes(int64_t depth) {
    return bytes_of<Decoder>(stored_depth<Decoder>(depth));
  }

  MOE_INLINE static const uint8_t* weight_at(const Gemm& gemm, int64_t column, int64_t k) {
    const Projection& matrix = gemm.matrix;
    return static_cast<const uint8_t*>(matrix.weight) +
           offset_of<Decoder>(gemm.expert * matrix.outputs + column, k,
                              column_bytes(matrix.inputs));
  }

  // Walks a K block from a column on, but for about its first `skipped` bytes.
  MOE_INLINE static WeightPrefetcher prefetcher_at(const Gemm& gemm, Interval block, int64_t column,
                                                   int64_t skipped) {
    constexpr int64_t kEndless = int64_t{1} << 40;
    const int64_t run = column_bytes(block.count) * Decoder::kInterleaved,
                  stride = column_bytes(gemm.matrix.inputs) * Decoder::kInterleaved;
    const uint8_t* start = weight_at(gemm, column, block.first);
    if (run == stride) return {start + skipped, kEndless, kEndless};
    return {start + ceil_div(skipped, run) * stride, run, stride};
  }

  // For the panel that starts at `column`, or else the first of the next half or K block.
  MOE_INLINE static WeightPrefetcher prefetcher_for(const Gemm& gemm, Interval block, int half,
                                                    int column) {
    if (column < gemm.columns) {  // whose first bytes the panel before has covered
      return prefetcher_at(gemm, block, gemm.column_of(half, column), kLeadBytes);
    }
    if (half + 1 < gemm.halves) return prefetcher_at(gemm, block, gemm.column_of(half + 1, 0), 0);
    block = gemm.block_after(block);
    if (block.count > 0) return prefetcher_at(gemm, block, gemm.first_column, 0);
    return {gemm.scratch, kCacheLine, 0};  // which stands still
  }
};

}  // namespace
}  // namespace moe::cpu
