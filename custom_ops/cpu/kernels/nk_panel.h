// What the kernels for quantised weights have in common: packed inputs, and panels of columns.
#pragma once

#include "cpu/kernels/decoders.h"

namespace moe::cpu {
namespace {

// The micro-kernel on packed weights has the registers of the [K,N] one, in a narrower shape.
constexpr int kPackedVectors = 2, kPackedRows = kMicroRows * kMicroVectors / kPackedVectors;

// K is taken in slices, so that one slice of packed weights fills a good part of the L1 cache.
template <class Math>
constexpr int kSliceDepth =
    min<int>((16 << 10) / (kPackedVectors * kLanes * sizeof(typename Math::Scalar)), kNkDepthUnit);

// One row's inputs to a slice. A K block's lie as [slices, rows].
template <class Math>
struct alignas(kCacheLine) PackedInputs {
  typename Math::Scalar values[kSliceDepth<Math>];
};

// Each so many inputs have a copy of their group's record. Only its first has the offset.
constexpr int kInputsPerRecord = 32;

template <>
struct alignas(kCacheLine) PackedInputs<Int16Math> {
  int16_t values[kSliceDepth<Int16Math>];
  Int16Math::Group groups[kSliceDepth<Int16Math> / kInputsPerRecord];

  MOE_INLINE const Int16Math::Group& group_at(unsigned k) const {
    return groups[k % kSliceDepth<Int16Math> / kInputsPerRecord];
  }
};

// Some columns of a matrix, within a K block. Below, k counts from the start of that block.
struct Panel {
  const uint8_t* weights;
  int64_t stride;  // the bytes of a whole column
  int columns;     // up to the tile's edge, so more than a kernel takes unless it is the last
  int depth;
  float* accumulators;  // [rows, kColumnUnit]
  // Weights are summed in segments of K, and each sum is scaled and accumulated.
  const float* scales;  // [groups, kColumnUnit]
  int group_shift;      // from k to its group
  int segment;          // a power of two

  MOE_INLINE const float* scales_at(unsigned k) const {
    return scales + (k >> group_shift) * kColumnUnit;
  }
};

template <class Decoder>
constexpr int kLeastGroupSize =
    describe(Decoder::kFormat).least_group ? describe(Decoder::kFormat).least_group : kFloat8Block;

// With the codes that fill up an interleaved column.
template <class Decoder>
MOE_INLINE int64_t stored_depth(int64_t depth) {
  return Decoder::kInterleaved > 1 ? round_up(depth, kInterleavedRun) : depth;
}

template <class Decoder>
MOE_INLINE int64_t bytes_of(uint64_t weights) {
  return weights * Decoder::kBits / 8;
}

// Where a weight lies in a matrix whose columns take `stride` bytes each.
template <class Decoder>
MOE_INLINE int64_t offset_of(uint64_t column, uint64_t k, int64_t stride) {
  const uint64_t turn = column % Decoder::kInterleaved;
  return (column - turn) * stride +
         bytes_of<Decoder>((k / kInterleavedRun * Decoder::kInterleaved + turn) * kInterleavedRun +
                           k % kInterleavedRun);
}

}  // namespace
}  // namespace moe::cpu
