// Copies a row tile's tokens into shared memory, from wherever they lie in the input.
#pragma once

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Eight lanes copy a row's 128 bytes, and go on to another row in each pass.
//
// The rows' addresses wait in shared memory and are read in batches of up to kMostAddresses.
// Computed on the spot, they would all pass through one pair of registers, and each copy would
// stall on the one before. On Hopper, the tensor cores would then wait for these warps.
template <int kThreads, int kMostRows, int kMostAddresses>
class TokenGather {
  static constexpr int kRowsPerPass = kThreads / 8;
  static constexpr int kPasses = kMostRows / kRowsPerPass;
  static constexpr int kBatch = kPasses / ceil_div(kPasses, kMostAddresses);
  static_assert(kMostRows % (kBatch * kRowsPerPass) == 0);
  static_assert(kRowsPerPass % 8 == 0, "a thread's rows must share one swizzle");

 public:
  struct alignas(kVectorBytes) Addresses {
    const char* of[kRowsPerPass][kPasses];
  };

  __device__ TokenGather(const Gemm& gemm, int first_row, int rows, Addresses& addresses)
      : addresses_(addresses.of[row_of(0)]),
        byte_(vector() * kVectorBytes),
        row_bytes_(gemm.input_bytes()),
        rows_(rows) {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kPasses; first += 8) {
      const int pass = first + vector(), row = first_row + min(row_of(pass), rows - 1);
      const int64_t source = gemm.source_rows ? gemm.source_rows[row] : row;
      if (pass < kPasses) addresses_[pass] = gemm.input.row(source);
    }
    __syncwarp();
  }

  // Copies the next kBlocks k-blocks, and calls await_room() before each batch. Rows past the
  // tile's end keep what they held: no other row's result depends on them.
  template <int kBlocks, class AwaitRoom>
  __device__ __forceinline__ void copy_next(char* to, int block_bytes, AwaitRoom await_room) {
    const uint32_t place = shared_address(to) + swizzled(row_of(0), vector());
    // The last term is zero. Without it, the compiler hoists every row's test and spills them.
    const int rows_left = rows_ - row_of(0) + byte_ / (1u << 31);
#pragma unroll
    for (int first = 0; first < kPasses; first += kBatch) {
      if (first > 0 && first * kRowsPerPass >= rows_) break;
      const char* from[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Written out, or the compiler moves each sum down to its copy.
        asm volatile("add.u64 %0, %1, %2;"
                     : "=l"(from[i])
                     : "l"(addresses_[first + i]), "l"(uint64_t{byte_}));
      }
      await_room();  // needed once, but it also keeps the sums ahead of the copies
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = (first + i) * kRowsPerPass;
        if (kBlocks > 1 && row >= rows_) break;
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          copy_vector_async_if(row < rows_left, place + b * block_bytes + row * kSwizzleBytes,
                               from[i] + b * kSwizzleBytes, byte_ + b * kSwizzleBytes < row_bytes_);
        }
      }
    }
    byte_ += kBlocks * kSwizzleBytes;
  }

 private:
  static __device__ int vector() { return threadIdx.x % 8; }
  static __device__ int row_of(int pass) {
    return pass * kRowsPerPass + threadIdx.x % kThreads / 8;
  }

  const char** addresses_;
  unsigned byte_;
  unsigned row_bytes_;
  int rows_;
};

}  // namespace moe::cuda
