// Copies a row tile's tokens into shared memory, from wherever they lie in the input.
#pragma once

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Eight lanes copy a row's 128 bytes. They share out the indices of their rows, to save registers.
template <int kThreads, int kMostRows>
class TokenGather {
 public:
  __device__ TokenGather(const Product& product, int first_row, int rows)
      : data_(static_cast<const char*>(product.input.data)),
        pitch_(2 * product.input.pitch),
        inputs_(product.weights.inputs),
        rows_(rows) {
#pragma unroll
    for (int i = 0; i < kIndices; ++i) {
      const int row = first_row + min(row_of(8 * i + vector()), rows - 1);
      sources_[i] = product.source_rows ? product.source_rows[row] : row;
    }
  }

  // Rows past the tile's end keep what they held: no other row's result depends on them.
  __device__ void copy(char* to, int block) const {
    const int input = block * kBlockDepth + vector() * kHalvesPerVector;
    const int bytes = bytes_inside(input, inputs_);
    const char* from = data_ + (bytes ? 2 * input : 0);
    to += swizzled(row_of(0), vector());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kRowsPerPass >= rows_) break;
      const unsigned source = __shfl_sync(kAllLanes, sources_[pass / 8], pass % 8, 8);
      if (row_of(pass) < rows_) {
        copy_vector_async(to + pass * kRowsPerPass * kSwizzleBytes, from + uint64_t{source} * pitch_, bytes);
      }
    }
  }

 private:
  static constexpr int kRowsPerPass = kThreads / 8;
  static constexpr int kPasses = ceil_div(kMostRows, kRowsPerPass);
  static constexpr int kIndices = ceil_div(kPasses, 8);
  static_assert(kRowsPerPass % 8 == 0, "a thread's rows must share one swizzle");

  static __device__ int vector() { return threadIdx.x % 8; }
  static __device__ int row_of(int pass) { return pass * kRowsPerPass + threadIdx.x % kThreads / 8; }

  const char* data_;
  unsigned pitch_;
  int inputs_;
  int rows_;
  int sources_[kIndices];
};

}  // namespace moe::cuda
