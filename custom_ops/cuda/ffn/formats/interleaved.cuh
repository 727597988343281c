// The byte layout of weight_quantize, which the integer and the 4-bit float formats share.
//
// A row of the byte matrix interleaves 2 or 4 columns, in the order in which the tensor cores want
// them, so that ldmatrix hands each lane its own codes. A k-block has kGroups scales a column.
#pragma once

#include "cuda/ffn/formats/pairs.cuh"
#include "cuda/ffn/formats/strip.cuh"

namespace moe::cuda {

template <class Decoder, int kBits, int kGroups>
struct InterleavedStrips : BoxStrips<Decoder, kStripColumns * kBits / 16, kSwizzleBytes> {
  static_assert(kInterleavedRun == kBlockK);
  static constexpr bool kIsInterleaved = true;
  static constexpr int kColumnsPerRow = 16 / kBits;

  static MOE_INLINE ByteMatrix matrix(const Projection& p) {
    return {p.outputs / kColumnsPerRow, 2 * round_up(p.inputs, kBlockK)};
  }
  static __device__ BoxOrigin origin(const Strip& strip) {
    return {strip.column / kColumnsPerRow, strip.k_block * kSwizzleBytes};
  }

 protected:
  // Sets each register to expand(word, place, half, group). Its two codes are the place-th of each
  // half of the word, and it is for fragment_column(half).
  template <class Expand>
  static __device__ __forceinline__ void expand_codes(const char* codes, Fragments& to,
                                                      Expand expand) {
    constexpr int kVectorsPerColumn = kBits / 2;
    // Word w of a lane is vector w % kVectorsPerColumn of its column in half w / kVectorsPerColumn.
    uint32_t words[kVectorsPerColumn / 2][4];
#pragma unroll
    for (int i = 0; i < kVectorsPerColumn / 2; ++i) {
      const int word = 4 * i + lane_index() / 8;
      const int column = 16 * warp_of_group() + word / kVectorsPerColumn * 8 + lane_index() % 8;
      const int vector = column % kColumnsPerRow * kVectorsPerColumn + word % kVectorsPerColumn;
      load_matrices(codes + swizzled(column / kColumnsPerRow, vector), words[i]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kMmaSteps; ++i) {
      const int pair = i / 2, word = i % 2 * kVectorsPerColumn + pair / kColumnsPerRow;
      to[i / 4][i % 4] = expand(words[word / 4][word % 4], pair % kColumnsPerRow, i % 2,
                                i / 4 * kGroups / kMmaSteps);
    }
  }

  // From an [E,groups,N] array to [kGroups][64]. Past the matrix's end the last group repeats.
  template <class Value>
  static __device__ __forceinline__ void copy_groups(char* to, const void* array,
                                                     const Strip& strip, int lane) {
    constexpr int kPerVector = Vector<Value>::kSize, kVectorsPerGroup = kStripColumns / kPerVector;
    const Projection& p = strip.weights;
    const int inputs = p.inputs, outputs = p.outputs, size = p.group_size;
    const int shift = size >= inputs ? 30 : __ffs(size) - 1, last = (inputs - 1) >> shift;
    const int column = strip.column + lane % kVectorsPerGroup * kPerVector;
    const Value* from =
        static_cast<const Value*>(array) + int64_t{strip.expert} * (last + 1) * outputs + column;
#pragma unroll
    for (int first = 0; first < kGroups * kVectorsPerGroup; first += kScaleCopiers) {
      const int input =
          strip.k_block * kBlockK + (first + lane) / kVectorsPerGroup * (kBlockK / kGroups);
      copy_vector_from_anywhere(to + (first + lane) * kVectorBytes,
                                from + int64_t{min(input >> shift, last)} * outputs,
                                column < outputs);
    }
  }

  // pairs[group] = convert(the group's byte for each of this lane's two columns). The four lanes
  // that have those columns convert a group each.
  template <class Convert>
  static __device__ __forceinline__ void convert_groups(const char* bytes,
                                                        uint32_t (&pairs)[kGroups],
                                                        Convert convert) {
    const auto* mine =
        reinterpret_cast<const uint8_t*>(bytes) + lane_index() % kGroups * kStripColumns;
    const uint32_t pair = convert(mine[fragment_column(0)], mine[fragment_column(1)]);
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      pairs[group] = __shfl_sync(kAllLanes, pair, group, 4);
  }
};

}  // namespace moe::cuda
