// Weight formats. Each says how a strip of weights, 64 columns by 64 inputs, gets into shared
// memory, and how it gets from there into the registers of a tensor-core instruction.
//
//   kStripBytes          the room that a strip takes
//   copy_strip(...)      starts the copy, with cp.async
//   load(...)            this warp's 16 columns as four 16x16 fragments
//   kSumFactor           what the sums still lack if load() has scaled the weights
//   kBoxed               whether a strip is a box of a byte matrix, which TMA can fetch
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Register r holds column lane/4 + 8*(r%2), at inputs 2*(lane%4) + 8*(r/2) and the next.
using Fragments = uint32_t[kMmaSteps][4];

// What a strip's scales are applied to. Only the first rounds the weights.
enum class Scaling { kWeights, kProducts, kFinalSums };

struct Strip {
  const Projection& weights;
  int expert;
  int column;
  int block;
  Scaling scaling;
};

template <class Format>
__device__ __forceinline__ Strip strip_of(const Product& product, int expert, int panel, int strip,
                                          int block) {
  return {product.weights, expert, product.strip_column(panel, strip), block,
          Format::has_column_scales(product.weights) ? Scaling::kFinalSums : Scaling::kWeights};
}

template <class Format>
inline constexpr int kBlocksPerStage = 1;

// The scales of a strip travel through the pipeline with it.
inline constexpr int kScaleBytes = kStripColumns * 2;

__device__ __forceinline__ int warp_of_panel() { return threadIdx.x / kWarp % 4; }
__device__ __forceinline__ int fragment_column(int half) {
  return 16 * warp_of_panel() + 8 * half + lane_index() / 4;
}

template <class Load = cute::SM75_U32x4_LDSM_N>
__device__ __forceinline__ void load_matrices(const char* row, uint32_t (&to)[4]) {
  Load::copy(*reinterpret_cast<const cute::uint128_t*>(row), to[0], to[1], to[2], to[3]);
}

// Calls copy(row, vector) for each vector of a box, shared out among `threads` threads.
template <int kRows, int kVectors, int kThreads, class Copy>
__device__ __forceinline__ void for_each_vector(Copy copy) {
#pragma unroll 4
  for (int i = threadIdx.x % kThreads; i < kRows * kVectors; i += kThreads) {
    copy(unsigned(i) / kVectors, unsigned(i) % kVectors);
  }
}

struct Unscaled {
  static constexpr bool kScaled = false;
  static constexpr bool kFloat8Inputs = false;
  static constexpr float kSumFactor = 1.0f;
  static MOE_INLINE bool has_column_scales(const Projection&) { return false; }
  static __device__ void copy_scales(char*, const Strip&, int) {}
};

struct ByteMatrix {
  int64_t rows;  // for each expert
  int64_t row_bytes;
};

struct BoxOrigin {
  int row;
  int byte;
};

// What all formats share whose strips are boxes of 16-byte vectors, swizzled as TMA does it.
template <class Format, int kRows, int kRowBytes>
struct Boxed {
  static constexpr bool kBoxed = true;
  static constexpr int kBoxRows = kRows;
  static constexpr int kBoxBytes = kRowBytes;
  static constexpr int kStripBytes = kRows * kRowBytes;

  static __device__ int offset(int row, int vector) {
    const int plain = row * kRowBytes + vector * kVectorBytes;
    return plain ^ (plain / kSwizzleBytes * kVectorBytes % kRowBytes);
  }

  template <int kThreads>
  static __device__ void copy_strip(char* to, const Strip& strip) {
    const ByteMatrix matrix = Format::matrix(strip.weights);
    const BoxOrigin origin = Format::origin(strip.column, strip.block);
    const char* base = static_cast<const char*>(strip.weights.weight);
    const char* box =
        base + (strip.expert * matrix.rows + origin.row) * matrix.row_bytes + origin.byte;
    for_each_vector<kRows, kRowBytes / kVectorBytes, kThreads>([&](int row, int vector) {
      const int byte = vector * kVectorBytes;
      const bool inside = origin.row + row < matrix.rows && origin.byte + byte < matrix.row_bytes;
      copy_vector_async(to + offset(row, vector), box + row * matrix.row_bytes + byte, inside);
    });
  }
};

// Rows that start anywhere are fetched as the aligned vectors that cover them, and the reader skips
// the bytes in front. The matrix's last vector is cut short, since memory may end there.
template <class Aligned>
struct Unaligned {
  static constexpr bool kBoxed = false;
  static constexpr int kPitch = Aligned::kBoxBytes + kVectorBytes;
  static constexpr int kStripBytes = 64 * kPitch;

  struct Source {
    uintptr_t first;  // the address of the box
    int64_t row_bytes;
    int rows_left;
    int bytes_left;

    __device__ int skip(int row) const {
      return (unsigned(first) + row * unsigned(row_bytes)) % kVectorBytes;
    }
  };

  static __device__ Source locate(const Strip& strip) {
    const ByteMatrix matrix = Aligned::matrix(strip.weights);
    const BoxOrigin origin = Aligned::origin(strip.column, strip.block);
    const int64_t offset =
        (strip.expert * matrix.rows + origin.row) * matrix.row_bytes + origin.byte;
    return {reinterpret_cast<uintptr_t>(strip.weights.weight) + offset, matrix.row_bytes,
            int(matrix.rows) - origin.row, int(matrix.row_bytes) - origin.byte};
  }

  // A thread keeps to rows 16 apart, which all have the same number of bytes in front.
  template <int kThreads>
  static __device__ void copy_strip(char* to, const Strip& strip) {
    const Source source = locate(strip);
    if (source.rows_left <= 64 && source.bytes_left <= kPitch)
      return copy_end<kThreads>(to, source);
    for_each_vector<16, kPitch / kVectorBytes, kThreads>([&](int first_row, int vector) {
      const int byte = vector * kVectorBytes - source.skip(first_row);
      const int rows = byte < source.bytes_left ? source.rows_left : 0;
      const uintptr_t from = source.first + first_row * source.row_bytes + byte;
#pragma unroll
      for (int row = 0; row < 64; row += 16) {
        copy_vector_async(to + (first_row + row) * kPitch + vector * kVectorBytes,
                          reinterpret_cast<const void*>(from + row * source.row_bytes),
                          first_row + row < rows);
      }
    });
  }

  template <int kThreads>
  static __device__ void copy_end(char* to, const Source& source) {
    const int64_t end = (source.rows_left - 1) * source.row_bytes + source.bytes_left;
    for_each_vector<64, kPitch / kVectorBytes, kThreads>([&](int row, int vector) {
      const int64_t offset = row * source.row_bytes + vector * kVectorBytes - source.skip(row);
      const char* from = reinterpret_cast<const char*>(source.first + offset);
      char* place = to + row * kPitch + vector * kVectorBytes;
      const int64_t bytes = row < source.rows_left ? end - offset : 0;
      if (bytes <= 0 || bytes >= kVectorBytes) return copy_vector_async(place, from, bytes > 0);
#pragma unroll 1
      for (int i = 0; i < kVectorBytes; ++i) place[i] = i < bytes ? from[i] : 0;
      __threadfence_block();
    });
  }
};

// 16-bit [K,N] with aligned rows. Hopper's tensor cores read these strips from shared memory.
template <class T>
struct Plain : Boxed<Plain<T>, kBlockDepth, kSwizzleBytes>, Unscaled {
  using Element = T;

  static MOE_INLINE ByteMatrix matrix(const Projection& p) { return {p.inputs, 2 * p.outputs}; }
  static __device__ BoxOrigin origin(int column, int block) {
    return {block * kBlockDepth, 2 * column};
  }

  static __device__ void load(const char* from, const char*, const Strip&, Fragments& to) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step) {
      const int input = step * kMmaDepth + lane / 16 * 8 + lane % 8;
      load_matrices<cute::SM75_U16x8_LDSM_T>(
          from + swizzled(input, 2 * warp_of_panel() + lane / 8 % 2), to[step]);
    }
  }
};

// 16-bit [K,N] of any size and address.
template <class T>
struct PlainUnaligned : Unaligned<Plain<T>>, Unscaled {
  using Element = T;
  using Base = Unaligned<Plain<T>>;

  static __device__ void load(const char* from, const char*, const Strip& strip, Fragments& to) {
    const auto row_of = [&](int input) {
      return reinterpret_cast<const uint16_t*>(from + input * Base::kPitch +
                                               Base::locate(strip).skip(input)) +
             fragment_column(0);
    };
    const uint16_t* even = row_of(lane_index() % 4 * 2);
    const uint16_t* odd = row_of(lane_index() % 4 * 2 + 1);
#pragma unroll
    for (int i = 0; i < 4 * kMmaSteps; ++i) {
      const int offset = i / 2 * 8 * (Base::kPitch / 2) + i % 2 * 8;
      to[i / 4][i % 4] = even[offset] | uint32_t(odd[offset]) << 16;
    }
  }
};

}  // namespace moe::cuda
