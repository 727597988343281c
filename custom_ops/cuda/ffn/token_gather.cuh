// Copies a row tile's tokens into shared memory, from wherever they lie in the input.
#pragma once

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Eight lanes copy a row's 128 bytes, and go on to another row in each pass.
//
// The rows' addresses wait in shared memory and are read a batch at a time. Computed on the spot,
// they would all pass through one pair of registers, and each copy would stall on the one before.
template <int kThreads, int kMostRows, int kBatch>
class TokenGather {
  static constexpr int kRowsPerPass = kThreads / 8;
  static constexpr int kPasses = round_up(ceil_div(kMostRows, kRowsPerPass), kBatch);
  static_assert(kRowsPerPass % 8 == 0, "a thread's rows must share one swizzle");

 public:
  struct alignas(kVectorBytes) Addresses {
    const char* of[kRowsPerPass][kPasses];
  };

  __device__ TokenGather(const Product& product, int first_row, int rows, Addresses& addresses)
      : addresses_(addresses.of[row_of(0)]), inputs_(product.input_columns()), rows_(rows) {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kPasses; first += 8) {
      const int pass = first + vector(), row = first_row + min(row_of(pass), rows - 1);
      const int64_t source = product.source_rows ? product.source_rows[row] : row;
      if (pass < kPasses)
        addresses_[pass] =
            static_cast<const char*>(product.input.data) + 2 * source * product.input.pitch;
    }
    __syncwarp();
  }

  // Calls await_room() before it writes. Rows past the tile's end keep what they held: no other
  // row's result depends on them.
  template <int kBlocks, class AwaitRoom>
  __device__ void copy(char* to, int block, int block_bytes, AwaitRoom await_room) const {
    const int input = block * kBlockDepth + vector() * kHalvesPerVector;
    to += swizzled(row_of(0), vector());
    int first = 0;
#pragma unroll 1
    do {
      const char* from[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Written out, or the compiler moves each sum down to its copy.
        asm volatile("mad.wide.s32 %0, %1, 2, %2;"
                     : "=l"(from[i])
                     : "r"(input), "l"(addresses_[first + i]));
      }
      if (first == 0) await_room();
      const int rows_left = rows_ - row_of(first);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (kBlocks > 1 && (first + i) * kRowsPerPass >= rows_) break;
        if (i * kRowsPerPass >= rows_left) continue;
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          copy_vector_async(to + b * block_bytes + i * kRowsPerPass * kSwizzleBytes,
                            from[i] + b * kSwizzleBytes, input + b * kBlockDepth < inputs_);
        }
      }
      to += kBatch * kRowsPerPass * kSwizzleBytes;
    } while ((first += kBatch) * kRowsPerPass < rows_);
  }

 private:
  static __device__ int vector() { return threadIdx.x % 8; }
  static __device__ int row_of(int pass) {
    return pass * kRowsPerPass + threadIdx.x % kThreads / 8;
  }

  const char** addresses_;
  int inputs_;
  int rows_;
};

}  // namespace moe::cuda
