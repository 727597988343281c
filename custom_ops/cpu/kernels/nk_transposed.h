// NkKernel::kStreamed and kPacked for quantised weights, which go through the micro-kernel.
//
// A panel is read in pieces, which are transposed in registers to put a column in each lane, and
// then decoded. Both kernels add the same terms in the same order.
#pragma once

#include "cpu/kernels/micro_kernel.h"
#include "cpu/kernels/nk_panel.h"
#include "cpu/kernels/prefetch.h"

namespace moe::cpu {
namespace {

// The micro-kernel on the segment of K that starts at `first`.
template <class Math, int kRows, int kVectors>
struct Segment : MicroKernel<Math, kRows, kVectors> {
  MOE_INLINE Segment(const PackedInputs<Math>* inputs, unsigned first) {
    if constexpr (kIsInteger<Math>) {
      this->for_each_accumulator([&](Ints& sum, int row, int) MOE_INLINE_LAMBDA {
        sum = Ints{} + inputs[row].group_at(first).offset;
      });
    }
  }

  MOE_INLINE void finish(const Panel& panel, const PackedInputs<Math>* inputs, int first) {
    this->for_each_accumulator([&](auto& sum, int row, int v) MOE_INLINE_LAMBDA {
      float* to = panel.accumulators + row * kColumnUnit + v * kLanes;
      Floats scale = load(panel.scales_at(first) + v * kLanes);
      if constexpr (kIsInteger<Math>) scale *= inputs[row].group_at(first).scale;
      store(to, multiply_add(__builtin_convertvector(sum, Floats), scale, load(to)));
    });
  }
};

constexpr int kUnrolledSteps = 4;
constexpr int kMaxPace = 2 * kPackedVectors * sizeof(Words);  // bytes prefetched in that many steps

// Multiplies kRows rows by a slice of packed weights. All formats of one arithmetic use this.
template <class Math, int kRows>
[[gnu::noinline]] void multiply_slice(const Panel& whole_panel, Interval slice, int first_row,
                                      const typename Math::Operand* weights,
                                      const PackedInputs<Math>* inputs,
                                      WeightPrefetcher& shared_prefetcher, int pace) {
  // Copies, which can stay in registers.
  WeightPrefetcher prefetcher = shared_prefetcher;
  Panel panel = whole_panel;
  panel.accumulators += first_row * kColumnUnit;
  inputs += first_row;
  int64_t k = 0;
  do {
    const int first = slice.first + k, end = min<int>(k + panel.segment, slice.count);
    Segment<Math, kRows, kPackedVectors> segment(inputs, first);
    do {
      prefetcher.burst<kMaxPace>(pace);
      MOE_UNROLL
      for (int i = 0; i < kUnrolledSteps; ++i, k += Math::kDepth, weights += kPackedVectors) {
        segment.step(weights, [&](int row) MOE_INLINE_LAMBDA { return inputs[row].values + k; });
      }
    } while (k < end);
    segment.finish(panel, inputs, first);
  } while (k < slice.count);
  shared_prefetcher = prefetcher;
}

template <class Decoder, class Math>
class NkTransposed {
  using Operand = typename Math::Operand;
  using Inputs = PackedInputs<Math>;
  static constexpr int kSlice = kSliceDepth<Math>;
  static constexpr int kStreamedVectors = streamed_vectors(kIsa, Math::kArithmetic);

  // A piece has a whole cache line of each column where that leaves enough registers.
  static constexpr int kPieceWords = kLanes < 16                                   ? 4
                                     : Decoder::kBits == 4 || kStreamedVectors > 1 ? 8
                                                                                   : 16;
  static constexpr int kPieceDepth = kPieceWords * 32 / Decoder::kBits;
  static constexpr int kPartDepth =
      min(kPieceDepth, kLeastGroupSize<Decoder>);  // may end a segment
  using Piece = Words[kPieceWords];

 public:
  static constexpr int kStreamedColumns = kStreamedVectors * kLanes;
  static constexpr int kPackedColumns = kPackedVectors * kLanes;
  using PackedSlice = Operand[kSlice / Math::kDepth][kPackedVectors];

  // The weights go from the registers straight into the micro-kernel.
  template <int kRows>
  static void multiply_streamed(const Panel panel, const Inputs* all_inputs,
                                WeightPrefetcher prefetcher) {
    const unsigned depth = panel.depth, segment_mask = panel.segment - 1;
    const auto inputs_at = [=](unsigned k)
                               MOE_INLINE_LAMBDA { return all_inputs + k / kSlice * kRows; };
    unsigned first = 0;
    Segment<Math, kRows, kStreamedVectors> segment(all_inputs, first);
    // Integer sums are exact in any order, so more chains can hide the multiplier's latency.
    // Only the small pieces of 4-bit weights leave the registers for many.
    constexpr int kEnoughChains = kLanes >= 16 && Decoder::kBits == 4 ? 8 : 4;
    constexpr int kChains = kIsInteger<Math>
                                ? min<int>(ceil_div(kEnoughChains, kRows * kStreamedVectors),
                                           Decoder::kBits == 4 ? 4 : 2)
                                : 1;
    MicroKernel<Math, kRows, kStreamedVectors> others[kChains];  // but for the first

    for (unsigned k = 0;; k += kPieceDepth) {
      Piece pieces[kStreamedVectors];
      MOE_UNROLL
      for (int v = 0; v < kStreamedVectors; ++v) load_piece(panel, v, k, pieces[v]);
      prefetcher.burst<sizeof pieces>(sizeof pieces);
      MOE_UNROLL
      for (int part = 0; part < kPieceDepth; part += kPartDepth) {
        MOE_UNROLL
        for (int i = part; i < part + kPartDepth; i += Math::kDepth) {
          Operand weights[kStreamedVectors];
          MOE_UNROLL
          for (int v = 0; v < kStreamedVectors; ++v) {
            weights[v] = Decoder::template operand<Math>(pieces[v], i);
          }
          const auto input_at = [&](int row) MOE_INLINE_LAMBDA {
            return inputs_at(k)[row].values + k % kSlice + i;
          };
          const int chain = i / Math::kDepth % kChains;
          chain ? others[chain].step(weights, input_at) : segment.step(weights, input_at);
        }
        const unsigned end = k + part + kPartDepth;
        if (end < depth && end & segment_mask) continue;
        MOE_UNROLL
        for (int chain = 1; chain < kChains; ++chain) segment.add(std::exchange(others[chain], {}));
        segment.finish(panel, inputs_at(first), first);
        if (end >= depth) return;
        first = end;
        segment = {inputs_at(first), first};
      }
    }
  }

  // Each slice is decoded once, into the L1 cache, and serves every row.
  static void multiply_packed(const Panel panel, const Inputs* inputs, int rows,
                              PackedSlice& packed, WeightPrefetcher prefetcher) {
    const int64_t bursts =
        ceil_div(rows, kPackedRows) * ceil_div(panel.depth, kUnrolledSteps * Math::kDepth);
    const int pace =
        min<int64_t>(ceil_div(bytes_of<Decoder>(kPackedColumns * panel.depth), bursts), kMaxPace);
    for (int first = 0; first < panel.depth; first += kSlice, inputs += rows) {
      const Interval slice{first, min(kSlice, panel.depth - first)};
      for (int v = 0; v < kPackedVectors; ++v) {
        for (int k = 0; k < slice.count; k += kPieceDepth) {
          Piece piece;
          load_piece(panel, v, first + k, piece);
          auto* steps = packed + k / Math::kDepth;
          MOE_UNROLL
          for (int i = 0; i < kPieceDepth; i += Math::kDepth) {
            steps[i / Math::kDepth][v] = Decoder::template operand<Math>(piece, i);
          }
        }
      }
      for_each_micro_tile<kPackedRows>(0, rows, [&](int row, auto count) MOE_INLINE_LAMBDA {
        multiply_slice<Math, count>(panel, slice, row, reinterpret_cast<Operand*>(packed), inputs,
                                    prefetcher, pace);
      });
    }
  }

 private:
  // The piece from input k on, of the panel's v-th vector of columns.
  MOE_INLINE static void load_piece(const Panel& panel, int v, unsigned k, Piece& piece) {
    if (Decoder::kInterleaved > 1 && v * kLanes >= panel.columns) v = 0;  // which stands in
    const uint8_t* from = panel.weights + offset_of<Decoder>(v * kLanes, k, panel.stride);
    int64_t stride = panel.stride;
    Piece padded;
    if constexpr (Decoder::kInterleaved == 1) {  // interleaved formats have whole pieces
      const int columns = panel.columns - v * kLanes, depth = panel.depth - k;
      if (__builtin_expect(columns < kLanes || depth < kPieceDepth, false)) {
        pad(from, stride, min(columns, kLanes), bytes_of<Decoder>(min(depth, kPieceDepth)), padded);
        from = reinterpret_cast<const uint8_t*>(padded);
        stride = sizeof padded / kLanes;
      }
    }
    load_transposed<Decoder::kInterleaved, kInterleavedRun * Decoder::kBits / 8>(from, stride,
                                                                                 piece);
  }

  // A copy of a piece on the matrix's edge, which zeros make whole.
  [[gnu::noinline]] static void pad(const uint8_t* from, int64_t stride, int columns, int bytes,
                                    Piece& padded) {
    __builtin_memset(padded, 0, sizeof padded);
    auto* to = reinterpret_cast<uint32_t*>(padded);
    for (int i = 0; i < columns; ++i)
      __builtin_memcpy(to + i * kPieceWords, from + i * stride, bytes);
  }
};

}  // namespace
}  // namespace moe::cpu
