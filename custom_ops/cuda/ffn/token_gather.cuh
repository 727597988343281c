// Copies a row tile's tokens into shared memory, from wherever they lie in the input.
#pragma once

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Eight lanes copy a row's 128 bytes, and go on to another row in each pass.
//
// The addresses of a batch of passes are in registers together. Computed on the spot, they would
// all go through one pair of registers, and each copy would stall on the one before. If a tile
// takes several batches, the addresses wait in shared memory.
template <int kThreads, int kMostRows, int kBatch>
class TokenGather {
  static constexpr int kRowsPerPass = kThreads / 8;
  static constexpr int kPasses = round_up(ceil_div(kMostRows, kRowsPerPass), kBatch);
  static constexpr bool kOneBatch = kPasses == kBatch;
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
    if constexpr (kOneBatch) read_addresses(0, 0);
  }

  // Called for blocks 0, kBlocks, 2*kBlocks and so on. Rows past the tile's end keep what they
  // held: no other row's result depends on them.
  template <int kBlocks = 1>
  __device__ __forceinline__ void copy(char* to, int block, int block_bytes = 0) {
    const int input = block * kBlockDepth + vector() * kHalvesPerVector;
    to += swizzled(row_of(0), vector());
    if constexpr (kOneBatch) {
      for (const char*& from : from_) advance(from, block == 0 ? input : kBlocks * kBlockDepth);
    } else {
      read_addresses(0, input);
    }
#pragma unroll 1
    for (int first = 0;;) {
      const int rows_left = rows_ - row_of(first);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (kBlocks > 1 && (first + i) * kRowsPerPass >= rows_) break;
#pragma unroll
        for (int b = 0; b < kBlocks && i * kRowsPerPass < rows_left; ++b) {
          copy_vector_async(to + b * block_bytes + i * kRowsPerPass * kSwizzleBytes,
                            from_[i] + b * kSwizzleBytes, input + b * kBlockDepth < inputs_);
        }
      }
      if (kOneBatch || (first += kBatch) * kRowsPerPass >= rows_) return;
      to += kBatch * kRowsPerPass * kSwizzleBytes;
      read_addresses(first, input);
    }
  }

 private:
  static __device__ int vector() { return threadIdx.x % 8; }
  static __device__ int row_of(int pass) {
    return pass * kRowsPerPass + threadIdx.x % kThreads / 8;
  }

  // Written out, or the compiler scatters the halves of the sum over unpaired registers.
  static __device__ void advance(const char*& address, int elements) {
    asm("mad.wide.s32 %0, %1, 2, %0;" : "+l"(address) : "r"(elements));
  }

  __device__ __forceinline__ void read_addresses(int first_pass, int input) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) advance(from_[i] = addresses_[first_pass + i], input);
  }

  const char** addresses_;
  int inputs_;
  int rows_;
  const char* from_[kBatch];
};

}  // namespace moe::cuda
