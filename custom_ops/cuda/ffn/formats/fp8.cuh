// E4M3 weights [N,K], with float32 scales for 128x128 blocks or for whole columns.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/ffn/formats/pairs.cuh"
#include "cuda/ffn/formats/strip.cuh"

namespace moe::cuda {

template <class T>
struct Fp8Scales : DecoderDefaults<T> {
  static constexpr int kScaleBytes = kVectorBytes;
  // What might overflow a block's scale, times the rebias.
  static constexpr float kAccumulatorScale = Fp8Scales::kIsFloat16 ? 1.0f : 0x1p32f;

  // Sums of one block are too short to average out the rounding of scaled weights.
  static MOE_INLINE bool has_column_scales(const Projection& p) {
    return !p.scale || p.inputs <= kFloat8Block;
  }
  static MOE_INLINE bool scales_weights(const Projection& p) { return !has_column_scales(p); }
  static __device__ const float* column_scale(const Projection& p, int expert, int column) {
    if (!p.scale) return p.column_scales.of(expert, column);
    return static_cast<const float*>(p.scale) + expert * ceil_div(p.outputs, kFloat8Block) +
           column / kFloat8Block;
  }

  static MOE_INLINE ByteMatrix matrix(const Projection& p) { return {p.outputs, p.inputs}; }
  static __device__ BoxOrigin origin(const Strip& strip) {
    return {strip.column, strip.k_block * kBlockK};
  }

  // A strip may straddle two blocks.
  static __device__ void copy_scales(char* to, const Strip& strip, int lane) {
    const Projection& p = strip.weights;
    const int rows = ceil_div(int(p.outputs), kFloat8Block),
              row = strip.column / kFloat8Block + lane;
    if (lane >= 2 || row >= rows) return;
    const int columns = ceil_div(int(p.inputs), kFloat8Block);
    const int64_t index = (int64_t{strip.expert} * rows + row) * columns +
                          min(strip.k_block * kBlockK / kFloat8Block, columns - 1);
    __pipeline_memcpy_async(to + lane * sizeof(float), static_cast<const float*>(p.scale) + index,
                            sizeof(float));
  }

  static constexpr bool kHasStripScales = true;

  static __device__ float strip_scale(const StagedStrip& strip, int half) {
    const int block =
        (unsigned(strip.column) % kFloat8Block + fragment_column(half)) / kFloat8Block;
    return reinterpret_cast<const float*>(strip.scales)[block];
  }
};

// Expands to 16 bits. Decoder::two_codes(strip, i) has those of register i in its low bytes.
template <class Decoder, class T>
struct Fp8Expanded : Fp8Scales<T> {
  static __device__ __forceinline__ void load(const StagedStrip& strip, Fragments& to) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // In two terms, or the scale's rounding would bias the whole block.
      const float scale = Fp8Expanded::strip_scale(strip, half) * kFactor;
      const auto high = bit_cast<Pair<T>>(both<T>(scale)),
                 low = bit_cast<Pair<T>>(both<T>(scale - float(high.x)));
#pragma unroll
      for (int i = half; i < 4 * kMmaSteps; i += 2) {
        const auto value = bit_cast<Pair<T>>(E4m3As<T>::pair(Decoder::two_codes(strip, i)));
        to[i / 4][i % 4] = bit_cast<uint32_t>(__hfma2(value, high, __hmul2(value, low)));
      }
    }
  }

  static __device__ __forceinline__ void load_unscaled(const StagedStrip& strip, Fragments& to) {
#pragma unroll
    for (int i = 0; i < 4 * kMmaSteps; ++i)
      to[i / 4][i % 4] =
          multiply<T>(E4m3As<T>::pair(Decoder::two_codes(strip, i)), both<T>(kFactor));
  }

 private:
  static constexpr float kFactor = E4m3As<T>::kRebias / Fp8Expanded::kAccumulatorScale;
};

// With aligned rows.
template <class T>
struct Fp8 : BoxStrips<Fp8<T>, kStripColumns, kBlockK>, Fp8Expanded<Fp8<T>, T> {
  static constexpr const char* kName = "FP8";

  static __device__ __forceinline__ uint32_t two_codes(const StagedStrip& strip, int i) {
    // The swizzle repeats after 8 rows, and only flips bits of the vector's number.
    const unsigned first = Fp8::offset(fragment_column(0), 0) + lane_index() % 4 * 2;
    const char* codes =
        strip.codes + (first ^ i / 4 * kVectorBytes) + i % 2 * 8 * kBlockK + i / 2 % 2 * 8;
    return *reinterpret_cast<const uint16_t*>(codes);
  }
};

// Of any size and address. What follows a row's end is finite, and meets zeros.
template <class T>
struct Fp8Unaligned : UnalignedStrips<Fp8<T>>, Fp8Expanded<Fp8Unaligned<T>, T> {
  static constexpr const char* kName = "unaligned FP8";

  static __device__ __forceinline__ uint32_t two_codes(const StagedStrip& strip, int i) {
    const auto* row =
        reinterpret_cast<const uint8_t*>(Fp8Unaligned::staged_row(strip, fragment_column(i % 2)));
    const uint8_t* pair = row + i / 2 * 8 + lane_index() % 4 * 2;
    return pair[0] | uint32_t(pair[1]) << 8;
  }
};

// As Hopper's FP8 tensor cores read it, for tokens that are FP8 too.
template <class T>
struct Fp8Native : BoxStrips<Fp8Native<T>, kStripColumns, kFloat8Block>, DecoderDefaults<T> {
  static constexpr bool kFp8Inputs = true;

  static MOE_INLINE ByteMatrix matrix(const Projection& p) { return Fp8<T>::matrix(p); }
  static __device__ BoxOrigin origin(const Strip& strip) {
    return {strip.column, strip.k_block * kFloat8Block};
  }

  // A column's scales, one for each k-block. Columns past the last get its scales.
  static __device__ const float* scales_along(const Projection& p, int expert, int column) {
    const int rows = ceil_div(int(p.outputs), kFloat8Block);
    return static_cast<const float*>(p.scale) +
           (int64_t{expert} * rows + min(column / kFloat8Block, rows - 1)) *
               ceil_div(int(p.inputs), kFloat8Block);
  }
};

}  // namespace moe::cuda
