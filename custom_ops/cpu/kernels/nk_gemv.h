// NkKernel::kGemv: a few rows times quantised weights, which are read in the order of their
// addresses.
//
// A vector runs along K, and its lanes are added at the column's end. That order of summation is
// this kernel's own. The weights are decoded where they lie, and the inputs are permuted to match.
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
    for (int k = 0; k < depth; k += kStepDepth) {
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

  // Takes up to kColumnUnit columns, in groups of at least kLeastGroup inputs.
  template <int kRows, int kLeastGroup = kLeastGroupSize<Decoder>>
  static void multiply(const Panel panel, const Step* inputs) {
    // Larger groups need fewer scales.
    if constexpr (kIsInteger<Math> && kLeastGroup < Int16Math::kMaxGroupSize &&
                  describe(Decoder::kFormat).scales == ScaleLayout::kGroups) {
      if (panel.segment > kLeastGroup) return multiply<kRows, 2 * kLeastGroup>(panel, inputs);
    }
    // One stream of weights is fastest, but two halve the loads of inputs.
    constexpr int kColumns = max(Decoder::kInterleaved, min(kRows, 2));
    constexpr int kVectors = kColumns / kVectorColumns;
    const int columns = min(panel.columns, kColumnUnit);
    const int depth = Decoder::kInterleaved > 1 ? round_up(panel.depth, kStepDepth) : panel.depth;
    const int lead = round_up(ceil_div(kLeadBytes, bytes_of<Decoder>(panel.depth)), kColumns);

    for (int column = 0; column < columns; column += kColumns) {
      const uint8_t* weights[kVectors];
      // Past the edge, the last column stands in. Interleaved columns come in whole sets.
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int own =
            Decoder::kInterleaved > 1 ? v * kVectorColumns : min(v, columns - 1 - column);
        weights[v] =
            panel.weights + column * panel.stride + offset_of<Decoder>(own, 0, panel.stride);
      }
      const uint8_t* ahead = weights[0] + lead * panel.stride;
      for (int64_t at = 0; at < kColumns * bytes_of<Decoder>(panel.depth); at += kPageBytes) {
        touch_page(ahead + at + kPageLeadBytes);
      }
      Floats totals[kRows][kVectors] = {};
      const Step* steps = inputs;
      // Takes `count` steps within one group. They sum from zero, so that they need not wait for
      // the multiplications before them.
      const auto advance = [&](int k, auto count, int bytes) MOE_INLINE_LAMBDA {
        constexpr int kSteps = count;
        MOE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Words words[kSteps];
          MOE_UNROLL
          for (int s = 0; s < kSteps; ++s, ahead += sizeof(Words)) {
            __builtin_prefetch(ahead);
            Words loaded{};
            __builtin_memcpy(&loaded, weights[v] + offset_of<Decoder>(0, k + s * kStepDepth, 0),
                             bytes);
            words[s] = in_register(loaded);
          }
          MOE_UNROLL
          for (int part = 0; part < kParts; ++part) {
            const Floats scale =
                scales_of<kLeastGroup>(panel, k + part * kLeastGroup, column + v * kVectorColumns);
            MOE_UNROLL
            for (int row = 0; row < kRows; ++row)
              add_steps<kRows, kLeastGroup>(words, steps + row, part, scale, totals[row][v]);
          }
        }
        steps += kSteps * kRows;
      };
      int k = 0;
      if constexpr (kIsInteger<Math> && kLeastGroup >= 2 * kStepDepth) {
        for (; k + 2 * kStepDepth <= depth; k += 2 * kStepDepth)
          advance(k, kConstant<2>, sizeof(Words));
      }
      for (; k + kStepDepth <= depth; k += kStepDepth) advance(k, kConstant<1>, sizeof(Words));
      if (Decoder::kInterleaved == 1 && k < depth)
        advance(k, kConstant<1>, bytes_of<Decoder>(depth - k));

      MOE_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int row = i / kVectors, v = i % kVectors;
        const Floats sums = across_lanes<kStepWords>(totals[row][v], add<Floats>);
        float* to = panel.accumulators + row * kColumnUnit + column + v * kVectorColumns;
        MOE_UNROLL
        for (int c = 0; c < kVectorColumns; ++c) to[c] += sums[c * kStepWords];
      }
    }
  }

 private:
  // The first input of each lane, within a step.
  MOE_INLINE static Ints lane_starts() {
    Ints starts;
    MOE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      starts[lane] = Decoder::input_of(lane % kStepWords, 0);
    return starts;
  }

  // For the lanes of a vector of columns, in the step whose first lane is at input k. Here and
  // below, broadcasts stream about twice as fast as loads of whole vectors do.
  template <int kLeastGroup>
  MOE_INLINE static Floats scales_of(const Panel& panel, int k, int column) {
    const auto at = [&](int input) MOE_INLINE_LAMBDA {
      const float* scales = panel.scales_at(input) + column;
      return kLaneNumbers<Ints> < kStepWords ? splat(scales[0]) : splat(scales[kVectorColumns - 1]);
    };
    constexpr int kHalf = kInterleavedRun / 2;
    if constexpr (kLeastGroup >= kStepDepth || kStepDepth == kHalf) return at(k);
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

  // For one row, whose first step is at `steps`.
  template <int kRows, int kLeastGroup, int kSteps>
  MOE_INLINE static void add_steps(const Words (&words)[kSteps], const Step* steps, int part,
                                   Floats scale, Floats& total) {
    typename Math::Accumulator sum{};
    if constexpr (kIsInteger<Math>) {
      const Step& inputs = steps[0];
      const Ints starts = lane_starts();
      if constexpr (Decoder::kZeroPoint != 0) sum = starts == 0 ? Ints{} + inputs.low.offset : 0;
      // Only int4's smallest groups give the halves different records.
      if constexpr (Decoder::kZeroPoint != 0 && kLeastGroup < kStepDepth) {
        sum = starts == kInputsPerRecord ? Ints{} + inputs.high.offset : sum;
        scale *= starts < kInputsPerRecord ? splat(inputs.low.scale) : splat(inputs.high.scale);
      } else {
        scale *= inputs.low.scale;
      }
    }
    MOE_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      MOE_UNROLL
      for (int i = part * kPartDepth; i < (part + 1) * kPartDepth; i += Math::kDepth) {
        const Operand weights = Decoder::template operand<Math>(words + s, Decoder::input_of(0, i));
        sum = multiply_add(weights, load_inputs(steps[s * kRows].operands[i / Math::kDepth]), sum);
      }
    }
    total = multiply_add(__builtin_convertvector(sum, Floats), scale, total);
  }
};

}  // namespace
}  // namespace moe::cpu
