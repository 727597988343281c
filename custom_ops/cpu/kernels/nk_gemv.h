// NkKernel::kGemv: a few rows times quantised weights, which are read in the order of their
// addresses.
//
// A vector runs along K. The weights are decoded where they lie, and the inputs are permuted to
// match. Integer lanes are added exactly at each segment's end, which gives the bits of the other
// kernels. Float lanes are added at the column's end, in an order that is this kernel's own.
#pragma once

#include "cpu/kernels/micro_kernel.h"
#include "cpu/kernels/nk_panel.h"
#include "cpu/kernels/prefetch.h"

namespace moe::cpu {
namespace {

template <class Decoder, class Math>
class NkGemv {
  using Operand = typename Math::Operand;
  // A step takes one vector of each column, or of each two if a turn is only half a vector.
  static constexpr int kStepWords =
      Decoder::kInterleaved > 1 ? min(kLanes, kInterleavedRun* Decoder::kBits / 32) : kLanes;
  static constexpr int kVectorColumns = kLanes / kStepWords;
  static constexpr int kWordDepth = 32 / Decoder::kBits, kStepDepth = kStepWords * kWordDepth;
  static_assert(kVectorColumns <= 2 && kStepDepth <= kInterleavedRun);
  // A word's weights span 32 inputs, which in NVFP4 are two groups.
  static constexpr int kParts = kLeastGroupSize<Decoder> < 32 ? 2 : 1,
                       kPartDepth = kWordDepth / kParts;

  // One row's inputs to a step, in the lanes of their weights. They lie as [steps, rows].
  struct FloatStep {
    alignas(4 * kStepWords) uint32_t operands[kWordDepth / Math::kDepth][kStepWords];
  };
  struct IntegerStep : FloatStep {
    Int16Math::Group low, high;  // for the two halves of the step
  };

 public:
  using Step = std::conditional_t<kIsInteger<Math>, IntegerStep, FloatStep>;

  static size_t scratch_bytes(int64_t depth, int rows) {
    return ceil_div(depth, kStepDepth) * rows * sizeof(Step);
  }

  static void permute_inputs(const PackedInputs<Math>* packed, int rows, int depth, Step* step) {
    for (int k = 0; k < stored_depth<Decoder>(depth); k += kStepDepth) {
      for (int row = 0; row < rows; ++row, ++step) {
        const auto& inputs = packed[k / kSliceDepth<Math> * rows + row];
        const auto* values = inputs.values + k % kSliceDepth<Math>;
        MOE_UNROLL
        for (int i = 0; i < kWordDepth; i += Math::kDepth) {
          MOE_UNROLL
          for (int word = 0; word < kStepWords; ++word) {
            step->operands[i / Math::kDepth][word] =
                read<uint32_t>(values + Decoder::input_of(word, i));
          }
        }
        if constexpr (kIsInteger<Math>) {
          step->low = inputs.group_at(k);
          step->high = inputs.group_at(k + kInputsPerRecord);
        }
      }
    }
  }

  // Takes up to kColumnUnit columns, in segments of at least kSegment inputs.
  template <int kRows, int kSegment = kLeastGroupSize<Decoder>>
  static void multiply(const Panel panel, const Step* inputs) {
    if constexpr (kIsInteger<Math> && kSegment < Int16Math::kMaxGroupSize &&
                  describe(Decoder::kFormat).scales == ScaleLayout::kGroups) {
      if (panel.segment > kSegment) return multiply<kRows, 2 * kSegment>(panel, inputs);
    }
    // One stream of weights is fastest, but two halve the loads of inputs.
    constexpr int kColumns = max(Decoder::kInterleaved, min(kRows, 2));
    const int columns = min(panel.columns, kColumnUnit);
    const int lead = round_up(ceil_div(kLeadBytes, bytes_of<Decoder>(panel.depth)), kColumns);
    for (int column = 0; column < columns; column += kColumns) {
      Reader<kColumns / kVectorColumns> reader;
      // Past the edge, the last column stands in. Interleaved columns come in whole sets.
      MOE_UNROLL
      for (int c = 0; c < kColumns; c += kVectorColumns) {
        const int own = Decoder::kInterleaved > 1 ? c : min(c, columns - 1 - column);
        reader.weights[c / kVectorColumns] =
            panel.weights + column * panel.stride + offset_of<Decoder>(own, 0, panel.stride);
      }
      reader.ahead = reader.weights[0] + lead * panel.stride;
      for (int64_t at = 0; at < kColumns * bytes_of<Decoder>(panel.depth); at += kPageBytes) {
        touch_page(reader.ahead + at + kPageLeadBytes);
      }
      if constexpr (kIsInteger<Math>) {
        multiply_integers<kRows, kSegment>(panel, column, reader, inputs);
      } else {
        multiply_floats<kRows>(panel, column, reader, inputs);
      }
    }
  }

 private:
  // Loads the steps of some columns, and prefetches as many bytes as it loads.
  template <int kVectors>
  struct Reader {
    const uint8_t* weights[kVectors];
    const uint8_t* ahead;

    MOE_INLINE Words step(int vector, int k, int bytes = sizeof(Words)) {
      __builtin_prefetch(std::exchange(ahead, ahead + sizeof(Words)));
      Words words{};
      __builtin_memcpy(&words, weights[vector] + offset_of<Decoder>(0, k, 0), bytes);
      return in_register(words);
    }
  };

  // One part of a step, for one row.
  MOE_INLINE static void add_products(Words words, const Step& inputs, int part,
                                      typename Math::Accumulator& sum) {
    MOE_UNROLL
    for (int i = part * kPartDepth; i < (part + 1) * kPartDepth; i += Math::kDepth) {
      const Operand weights = Decoder::template operand<Math>(&words, Decoder::input_of(0, i));
      sum = multiply_add(weights, load_inputs(inputs.operands[i / Math::kDepth]), sum);
    }
  }

  template <int kRows, int kSegment, int kVectors>
  MOE_INLINE static void multiply_integers(const Panel& panel, int column, Reader<kVectors> reader,
                                           const Step* inputs) {
    // A step may hold several segments, each in a span of its own, or in a part of one.
    constexpr int kSpanDepth = kSpanLanes * kWordDepth;
    constexpr int kSegmentLanes = min(max(kSegment, kSpanDepth), kStepDepth) / kWordDepth;
    // Four vectors of sums fold into one, so two rows may share it. Each span then has its lanes as
    // [rows, vectors], and the totals stay in those lanes until the column ends.
    constexpr int kSharing = min(kSpanLanes / kVectors, kRows), kTotals = ceil_div(kRows, kSharing);
    const Ints lane = kLaneNumbers<Ints>, in_second_row = lane % kSpanLanes >= kVectors;
    const Ints columns = lane % kVectors * kVectorColumns + lane / kStepWords;
    const auto in_lanes = [&](const float* from) MOE_INLINE_LAMBDA {
      return __builtin_shuffle(load_span(from + column), lane / kSpanLanes * kSpanLanes + columns);
    };
    const auto by_row = [&](int total, auto value_of) MOE_INLINE_LAMBDA {
      const int first = total * kSharing, second = min(first + kSharing, kRows) - 1;
      return first == second ? value_of(first) : in_second_row ? value_of(second) : value_of(first);
    };
    Floats totals[kTotals];
    MOE_UNROLL
    for (int t = 0; t < kTotals; ++t) {
      totals[t] = by_row(t, [&](int row) MOE_INLINE_LAMBDA {
        return in_lanes(panel.accumulators + row * kColumnUnit);
      });
    }

    const auto advance = [&](int k, auto steps) MOE_INLINE_LAMBDA {
      Ints sums[kRows][kParts][kVectors] = {};
      MOE_UNROLL
      for (int i = 0; i < int{decltype(steps)::value} * kVectors; ++i) {
        const int step = i / kVectors, v = i % kVectors;
        const Words words = reader.step(v, k + step * kStepDepth);
        MOE_UNROLL
        for (int j = 0; j < kRows * kParts; ++j) {
          const int row = j / kParts, part = j % kParts;
          add_products(words, inputs[step * kRows + row], part, sums[row][part][v]);
        }
      }
      MOE_UNROLL
      for (int at = 0; at < kStepDepth; at += kSegment) {
        const Floats scales = in_lanes(panel.scales_at(k + at));
        const auto group_of = [&](int row) MOE_INLINE_LAMBDA {
          return at < kInputsPerRecord ? &inputs[row].low : &inputs[row].high;
        };
        MOE_UNROLL
        for (int t = 0; t < kTotals; ++t) {
          const int part = at / kSegment % kParts, second = min((t + 1) * kSharing, kRows) - 1;
          Ints sum = second == t * kSharing
                         ? add_lanes<kSegmentLanes>(sums[second][part])
                         : add_lanes<kSegmentLanes>(sums[second - (kSharing - 1)][part],
                                                    sums[second][part]);
          if (at >= kSpanDepth) sum = __builtin_shuffle(sum, lane ^ kSpanLanes);
          if constexpr (Decoder::kZeroPoint != 0) {
            sum += by_row(
                t, [&](int row) MOE_INLINE_LAMBDA { return Ints{} + group_of(row)->offset; });
          }
          const Floats input_scales =
              by_row(t, [&](int row) MOE_INLINE_LAMBDA { return splat(group_of(row)->scale); });
          totals[t] =
              multiply_add(__builtin_convertvector(sum, Floats), scales * input_scales, totals[t]);
        }
      }
      inputs += steps * kRows;
    };
    constexpr int kDepth = max(kSegment, kStepDepth);
    const int depth = stored_depth<Decoder>(panel.depth);
    int k = 0;
    for (; k + kDepth <= depth; k += kDepth) advance(k, kConstant<kDepth / kStepDepth>);
    if (kDepth > kInterleavedRun && k < depth) advance(k, kConstant<kInterleavedRun / kStepDepth>);
    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors * kVectorColumns; ++i) {
      const int row = i / kVectorColumns / kVectors, v = i / kVectorColumns % kVectors,
                c = i % kVectorColumns;
      panel.accumulators[row * kColumnUnit + column + v * kVectorColumns + c] =
          totals[row / kSharing][c * kStepWords + row % kSharing * kVectors + v];
    }
  }

  // Lane v of each span gets the sum of the v-th vector over the kCount lanes around it.
  template <int kCount, int kVectors>
  MOE_INLINE static Ints add_lanes(const Ints (&vectors)[kVectors]) {
    if constexpr (kVectors == 2) {
      return across_lanes<kCount, 2>(fold<1>(vectors[0], vectors[1]), add<Ints>);
    } else {
      return add_lanes<kCount>(vectors, vectors + 2);
    }
  }

  // The same for two pairs of vectors.
  template <int kCount>
  MOE_INLINE static Ints add_lanes(const Ints* first, const Ints* second) {
    const Ints sums = fold<2>(fold<1>(first[0], first[1]), fold<1>(second[0], second[1]));
    return across_lanes<kCount, kSpanLanes>(sums, add<Ints>);
  }

  template <int kRows, int kVectors>
  MOE_INLINE static void multiply_floats(const Panel& panel, int column, Reader<kVectors> reader,
                                         const Step* inputs) {
    Floats totals[kRows][kVectors] = {};
    const auto advance = [&](int k, int bytes) MOE_INLINE_LAMBDA {
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Words words = reader.step(v, k, bytes);
        MOE_UNROLL
        for (int part = 0; part < kParts; ++part) {
          const Floats scale =
              scales_of(panel, k + part * kLeastGroupSize<Decoder>, column + v * kVectorColumns);
          MOE_UNROLL
          for (int row = 0; row < kRows; ++row) {
            Floats sum{};  // so that a step need not wait for the one before
            add_products(words, inputs[row], part, sum);
            totals[row][v] = multiply_add(sum, scale, totals[row][v]);
          }
        }
      }
      inputs += kRows;
    };
    const int depth = stored_depth<Decoder>(panel.depth);
    int k = 0;
    for (; k + kStepDepth <= depth; k += kStepDepth) advance(k, sizeof(Words));
    if (Decoder::kInterleaved == 1 && k < depth) advance(k, bytes_of<Decoder>(depth - k));

    MOE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int row = i / kVectors, v = i % kVectors;
      const Floats sums = across_lanes<kStepWords>(totals[row][v], add<Floats>);
      float* to = panel.accumulators + row * kColumnUnit + column + v * kVectorColumns;
      MOE_UNROLL
      for (int c = 0; c < kVectorColumns; ++c) to[c] += sums[c * kStepWords];
    }
  }

  // The first input of each lane, within a step.
  MOE_INLINE static Ints lane_starts() {
    Ints starts;
    MOE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      starts[lane] = Decoder::input_of(lane % kStepWords, 0);
    return starts;
  }

  // For the lanes of a vector of columns, in the step whose first lane is at input k. Broadcasts
  // stream about twice as fast as loads of whole vectors do.
  MOE_INLINE static Floats scales_of(const Panel& panel, int k, int column) {
    const auto at = [&](int input) MOE_INLINE_LAMBDA {
      const float* scales = panel.scales_at(input) + column;
      return kLaneNumbers<Ints> < kStepWords ? splat(scales[0]) : splat(scales[kVectorColumns - 1]);
    };
    constexpr int kHalf = kInterleavedRun / 2;
    if constexpr (kLeastGroupSize<Decoder> >= kStepDepth || kStepDepth == kHalf) return at(k);
    return lane_starts() < kHalf ? at(k) : at(k + kHalf);
  }

  // The same inputs for each column of a vector.
  MOE_INLINE static Operand load_inputs(const uint32_t (&words)[kStepWords]) {
    if constexpr (kVectorColumns == 1) {
      return read<Operand>(words);
    } else {
      return Operand(load_twice(words));
    }
  }
};

}  // namespace
}  // namespace moe::cpu
