// What the token warps copy for FP8 tokens. A stage is short, and the consumers' scaling takes most
// of the issue slots, so these work out as little as they can for each.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/ffn/sm90/grouped/layout.cuh"

namespace moe::cuda::sm90::grouped {

// Written out, or the compiler multiplies, which waits long for the consumers' arithmetic.
template <class T>
__device__ __forceinline__ const T* element_at(const T* start, int index) {
  asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(start) : "r"(index), "n"(sizeof(T)));
  return start;
}

// Eight lanes copy a row's 128 bytes, and go on to another row in each pass. Each lane looks up the
// row of one pass in either half of the tile, and copies its scales.
template <class Decoder>
class Fp8Loader {
  static constexpr int kLanes = kSwizzleBytes / kVectorBytes;
  static constexpr int kRowsPerPass = kTokenThreads / kLanes, kPasses = kFp8Rows / kRowsPerPass;
  using Block = char[kSwizzleBytes];
  static_assert(kPasses == 2 * kLanes);

 public:
  static constexpr int kSpan = 8;  // k-blocks that one set of addresses serves

  struct Addresses {
    const Block* of[kPasses];
  };

  __device__ Fp8Loader(const Gemm& gemm, const Tile& tile) : input_(gemm.input), rows_(tile.rows) {
    const int strip = thread() % kTileStrips;
    strip_scales_ =
        Decoder::scales_along(gemm.weights, tile.expert,
                              gemm.strip_column(tile.panel_of(strip / kStrips), strip % kStrips));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.first_row + min(my_row(half), tile.rows - 1);
      first_blocks_[half] = (gemm.source_rows ? gemm.source_rows[row] : row) * input_.fp8_blocks();
    }
  }

  __device__ __forceinline__ Addresses addresses_from(int k_block) const {
    const auto* column =
        reinterpret_cast<const Block*>(input_.data + thread() % kLanes * kVectorBytes);
    Addresses addresses;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int block =
          __shfl_sync(kAllLanes, first_blocks_[pass / kLanes] + k_block, pass % kLanes, kLanes);
      addresses.of[pass] = element_at(column, block);
    }
    return addresses;
  }

  // Each k-block of a span has code of its own, in which its offset is a constant.
  __device__ __forceinline__ void gather(char* to, const Addresses& addresses, int k_block) const {
    to += swizzled(thread() / kLanes, thread() % kLanes);
    with_row_count<1, kSpan>(k_block % unsigned{kSpan} + 1, [&](auto blocks) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass == kPasses / 2 && rows_ <= kFp8RowStep) break;
        copy_vector_async(to + pass * kRowsPerPass * kSwizzleBytes,
                          addresses.of[pass] + (blocks.value - 1));
      }
    });
  }

  __device__ __forceinline__ void copy_scales(Fp8StageScales* to, int k_block) const {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      __pipeline_memcpy_async(to->rows + my_row(half),
                              element_at(input_.fp8_scales, first_blocks_[half] + k_block),
                              sizeof(float));
    if (thread() < kTileStrips)
      __pipeline_memcpy_async(to->strips.at + thread(), element_at(strip_scales_, k_block),
                              sizeof(float));
  }

 private:
  static __device__ int thread() { return threadIdx.x % kTokenThreads; }
  static __device__ int my_row(int half) {
    return (half * kLanes + thread() % kLanes) * kRowsPerPass + thread() / kLanes;
  }

  const Rows& input_;
  int rows_;
  int first_blocks_[2];  // of its rows, among all of the input's; past the tile, of its last
  const float* strip_scales_;
};

// What 16-bit tokens have in its place.
struct NoFp8Loader {
  __device__ NoFp8Loader(const Gemm&, const Tile&) {}
  __device__ void copy_scales(Fp8StageScales*, int) const {}
};

}  // namespace moe::cuda::sm90::grouped
