// What all decoders share. A decoder says how a strip of one format's weights, 64 columns by 64
// inputs, gets into shared memory, and from there into the registers of a tensor-core instruction.
//
//   kStripBytes, kScaleBytes   the room that a strip and its scales take
//   kIsBox                     whether a strip is a box of a byte matrix, which TMA can fetch
//   copy_strip, copy_scales    start the copies, with cp.async
//   scales_weights             whether those scales exist
//   load                       this warp's 16 columns, as four 16x16 fragments
//   load_unscaled              where kHasStripScales, the same without them
//   strip_scale                where kHasStripScales, the one that a column has in this strip
//   kAccumulatorScale          the factor that load() leaves to the epilogue
//   column_scale               a further one, where has_column_scales
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

// Register r holds column lane/4 + 8*(r%2), at inputs 2*(lane%4) + 8*(r/2) and the next.
using Fragments = uint32_t[kMmaSteps][4];

struct Strip {
  const Projection& weights;
  int expert;
  int column;
  int k_block;
};

// A strip that has arrived in shared memory.
struct StagedStrip : Strip {
  const char* codes;
  const char* scales;
};

inline constexpr int kScaleCopiers = 8;  // the lanes that call copy_scales() for one strip

// How many k-blocks make up the bytes of a dense one.
template <class Decoder>
inline constexpr int kPacking = std::max(1, kStripColumns* kSwizzleBytes / Decoder::kStripBytes);

__device__ __forceinline__ int fragment_column(int half) {
  return 16 * warp_of_group() + 8 * half + lane_index() / 4;
}

template <class Load = cute::SM75_U32x4_LDSM_N>
__device__ __forceinline__ void load_matrices(const char* row, uint32_t (&to)[4]) {
  Load::copy(*reinterpret_cast<const cute::uint128_t*>(row), to[0], to[1], to[2], to[3]);
}

// Calls copy(row, vector) for each vector of a box, spread over kThreads threads.
template <int kRows, int kVectors, int kThreads, class Copy>
__device__ __forceinline__ void for_each_vector(Copy copy) {
#pragma unroll 4
  for (int i = threadIdx.x % kThreads; i < kRows * kVectors; i += kThreads) {
    copy(unsigned(i) / kVectors, unsigned(i) % kVectors);
  }
}

template <class T>
struct DecoderDefaults {
  using Element = T;
  static constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
  static constexpr bool kFp8Inputs = false;
  static constexpr int kScaleBytes = 0;
  static constexpr bool kHasStripScales = false;
  static constexpr float kAccumulatorScale = 1.0f;

  static MOE_INLINE bool scales_weights(const Projection&) { return false; }
  static __device__ void copy_scales(char*, const Strip&, int) {}
  static MOE_INLINE bool has_column_scales(const Projection&) { return false; }
  static __device__ const float* column_scale(const Projection& p, int expert, int column) {
    return p.column_scales.of(expert, column);
  }
};

// Calls body(load), where load(strip, fragments) suits these weights. A branch in a main loop
// would keep the expanding from overlapping the multiplying.
template <class Decoder, class Body>
__device__ __forceinline__ void with_load(const Projection& weights, Body body) {
  if constexpr (Decoder::kHasStripScales) {
    if (!Decoder::scales_weights(weights))
      return body(
          [](const StagedStrip& strip, Fragments& to) { Decoder::load_unscaled(strip, to); });
  }
  body([](const StagedStrip& strip, Fragments& to) { Decoder::load(strip, to); });
}

struct ByteMatrix {
  int64_t rows;  // for each expert
  int64_t row_bytes;
};

struct BoxOrigin {
  int row;
  int byte;
};

// For strips that are boxes of 16-byte vectors, swizzled as TMA does it.
template <class Decoder, int kRows, int kRowBytes>
struct BoxStrips {
  static constexpr bool kIsBox = true;
  static constexpr bool kIsInterleaved = false;  // then there is no decoder for unaligned weights
  static constexpr int kBoxRows = kRows;
  static constexpr int kBoxBytes = kRowBytes;
  static constexpr int kStripBytes = kRows * kRowBytes;

  static __device__ int offset(int row, int vector) {
    const unsigned plain = row * kRowBytes + vector * kVectorBytes;
    return plain ^ (plain / kSwizzleBytes * kVectorBytes % kRowBytes);
  }

  // A thread keeps to one vector of rows that are kRowsPerPass apart.
  template <int kThreads>
  static __device__ __forceinline__ void copy_strip(char* to, const Strip& strip) {
    constexpr int kVectors = kRowBytes / kVectorBytes, kRowsPerPass = kThreads / kVectors;
    const int first_row = threadIdx.x % kThreads / kVectors, vector = threadIdx.x % kVectors;
    const ByteMatrix matrix = Decoder::matrix(strip.weights);
    const BoxOrigin origin = Decoder::origin(strip);
    const int byte = origin.byte + vector * kVectorBytes, row = origin.row + first_row;
    const int rows_left = byte < int(matrix.row_bytes) ? int(matrix.rows) - row : 0;
    const char* from = static_cast<const char*>(strip.weights.weight) +
                       (strip.expert * matrix.rows + row) * matrix.row_bytes + byte;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsPerPass) {
      char* place = to + offset(first_row, vector) + down * kRowBytes;
      if constexpr (Decoder::kIsInterleaved) {
        copy_vector_from_anywhere(place, from + down * matrix.row_bytes, down < rows_left);
      } else {
        copy_vector_async(place, from + down * matrix.row_bytes, down < rows_left);
      }
    }
  }
};

// Rows that start anywhere are fetched as the aligned vectors that cover them, and the reader skips
// the bytes in front. The matrix's last vector is cut short, since memory may end there.
template <class Aligned>
struct UnalignedStrips {
  static constexpr bool kIsBox = false;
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
    const BoxOrigin origin = Aligned::origin(strip);
    const int64_t offset =
        (strip.expert * matrix.rows + origin.row) * matrix.row_bytes + origin.byte;
    return {reinterpret_cast<uintptr_t>(strip.weights.weight) + offset, matrix.row_bytes,
            int(matrix.rows) - origin.row, int(matrix.row_bytes) - origin.byte};
  }

  static __device__ const char* staged_row(const StagedStrip& strip, int row) {
    return strip.codes + row * kPitch + locate(strip).skip(row);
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

}  // namespace moe::cuda
