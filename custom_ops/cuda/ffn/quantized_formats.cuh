// The quantised weight formats. They expand to 16 bits on the way into registers.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/ffn/formats.cuh"

namespace moe::cuda {

// (bits & kMask) | kSet in one instruction. Left to itself, the compiler spends one on each
// constant.
template <uint32_t kMask, uint32_t kSet, bool kInvert = false>
__device__ __forceinline__ uint32_t mask_and_set(uint32_t bits) {
  constexpr int kTable = ((kInvert ? 0x0f : 0xf0) & 0xcc) | 0xaa;
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(bits) : "n"(kMask), "n"(kSet), "n"(kTable));
  return bits;
}

template <class T>
__device__ __forceinline__ uint32_t subtract(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hsub2(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

// weight_quantize's two layouts. A row of the byte matrix interleaves 2 or 4 columns, in the order
// in which the tensor cores want them, so that ldmatrix hands each lane its own values.
template <class T, int kBits>
struct Integer : Boxed<Integer<T, kBits>, kStripColumns * kBits / 16, kSwizzleBytes> {
  using Element = T;
  static constexpr bool kScaled = true;
  static constexpr bool kFloat8Inputs = false;
  static constexpr float kSumFactor = 1.0f;
  static constexpr int kColumnsPerRow = 16 / kBits;
  static constexpr int kVectorsPerColumn = kBits / 2;

  static MOE_INLINE ByteMatrix matrix(const Projection& p) {
    return {p.outputs / kColumnsPerRow, 2 * p.inputs};
  }
  static __device__ BoxOrigin origin(int column, int block) {
    return {column / kColumnsPerRow, block * kSwizzleBytes};
  }

  // One scale for a whole column can be left to the epilogue, where it is free and exact.
  static MOE_INLINE bool has_column_scales(const Projection& p) { return p.group_size >= p.inputs; }
  static __device__ const T* column_scale(const Projection& p, int expert, int column) {
    return static_cast<const T*>(p.scale) + expert * p.outputs + column;
  }

  static __device__ float scale_of(const char* scales, const Strip&, int half) {
    return reinterpret_cast<const T*>(scales)[fragment_column(half)];
  }

  // Called by eight lanes.
  static __device__ void copy_scales(char* to, const Strip& strip, int lane) {
    const Projection& p = strip.weights;
    if (strip.column >= p.outputs) return;
    const int shift = has_column_scales(p) ? 30 : p.group_size == kBlockDepth ? 0 : 1;
    const int last_block = int(p.inputs) / kBlockDepth - 1;
    const int64_t groups = (last_block >> shift) + 1;
    const T* from = static_cast<const T*>(p.scale) +
                    (strip.expert * groups + (min(strip.block, last_block) >> shift)) * p.outputs +
                    strip.column;
    copy_vector_async(to + lane * kVectorBytes, from + lane * kHalvesPerVector);
  }

  // The low bits of each half of `bits`, less the stored offset. They become the mantissa of a
  // float whose last place is worth one.
  static __device__ uint32_t expand(uint32_t bits) {
    constexpr bool kWideMantissa = std::is_same_v<T, Float16>;
    constexpr uint32_t kBoth = 0x00010001;
    constexpr uint32_t kUnit = (kWideMantissa ? 0x6400 : 0x4300) * kBoth;
    constexpr uint32_t kOffset = (1 << (kBits - 1)) * kBoth;
    if constexpr (kBits == 4 || kWideMantissa) {
      return subtract<T>(mask_and_set<2 * kOffset - kBoth, kUnit>(bits), kUnit | kOffset);
    } else {
      // bfloat16 has room for seven bits. The eighth picks 128 or 256 as what to subtract.
      return subtract<T>(mask_and_set<kOffset - kBoth, kUnit>(bits),
                         mask_and_set<kOffset, kUnit, true>(bits));
    }
  }

  static __device__ void load(const char* from, const char* scales, const Strip& strip,
                              Fragments& to) {
    // Read even if they go unused: behind the test below, nothing would hide their latency.
    const auto* early = reinterpret_cast<const volatile uint16_t*>(scales);
    const uint16_t scale_bits[] = {early[fragment_column(0)], early[fragment_column(1)]};
    // Word w of a lane is vector w % kVectorsPerColumn of its column in half w / kVectorsPerColumn.
    uint32_t words[kVectorsPerColumn / 2][4];
#pragma unroll
    for (int i = 0; i < kVectorsPerColumn / 2; ++i) {
      const int word = 4 * i + lane_index() / 8;
      const int column = 16 * warp_of_panel() + word / kVectorsPerColumn * 8 + lane_index() % 8;
      const int vector = column % kColumnsPerRow * kVectorsPerColumn + word % kVectorsPerColumn;
      load_matrices(from + swizzled(column / kColumnsPerRow, vector), words[i]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kMmaSteps; ++i) {
      const int pair = i / 2, word = i % 2 * kVectorsPerColumn + pair / kColumnsPerRow;
      to[i / 4][i % 4] = expand(words[word / 4][word % 4] >> (pair % kColumnsPerRow * kBits));
    }
    if (strip.scaling != Scaling::kWeights) return;
#pragma unroll
    for (int i = 0; i < 4 * kMmaSteps; ++i) {
      const T scale = bit_cast<T>(scale_bits[i % 2]);
      uint32_t& pair = to[i / 4][i % 4];
      pair = bit_cast<uint32_t>(__hmul2(bit_cast<Pair<T>>(pair), Pair<T>(scale, scale)));
    }
  }
};

// What the FP8 layouts share: a float32 scale for each 128x128 block.
template <class T, int kDepth = kBlockDepth>
struct BlockScaled {
  using Element = T;
  static constexpr bool kScaled = true;
  static constexpr bool kFloat8Inputs = kDepth == kFloat8Block;
  static constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
  // Sign-extended and shifted, a byte has its fields in place, but is short by the exponents'
  // biases. The scale makes up for that, and leaves to the sums what might overflow it.
  static constexpr float kRebias = kIsFloat16 ? 0x1p8f : 0x1p120f;
  static constexpr float kSumFactor = kIsFloat16 ? 1.0f : 0x1p32f;

  // Such short sums would not average out the rounding of scaled weights.
  static MOE_INLINE bool has_column_scales(const Projection& p) {
    return !kFloat8Inputs && p.inputs <= kFloat8Block;
  }
  static __device__ const float* column_scale(const Projection& p, int expert, int column) {
    return static_cast<const float*>(p.scale) + expert * ceil_div(p.outputs, kFloat8Block) +
           column / kFloat8Block;
  }

  static MOE_INLINE ByteMatrix matrix(const Projection& p) { return {p.outputs, p.inputs}; }
  static __device__ BoxOrigin origin(int column, int block) { return {column, block * kDepth}; }

  // A strip may straddle two blocks.
  static __device__ void copy_scales(char* to, const Strip& strip, int lane) {
    const Projection& p = strip.weights;
    const int rows = ceil_div(int(p.outputs), kFloat8Block),
              row = strip.column / kFloat8Block + lane;
    if (lane >= 2 || row >= rows) return;
    const int columns = ceil_div(int(p.inputs), kFloat8Block);
    const int64_t index = (int64_t{strip.expert} * rows + row) * columns +
                          min(strip.block * kDepth / kFloat8Block, columns - 1);
    __pipeline_memcpy_async(to + lane * sizeof(float), static_cast<const float*>(p.scale) + index,
                            sizeof(float));
  }

  static __device__ float scale_of(const char* scales, const Strip& strip, int half) {
    const int block = (strip.column % kFloat8Block + fragment_column(half)) / kFloat8Block;
    return reinterpret_cast<const float*>(scales)[block];
  }

  // bytes_of(i) has the two values of register i in its low bytes.
  template <class BytesOf>
  static __device__ void expand(const char* scales, const Strip& strip, Fragments& to,
                                BytesOf bytes_of) {
    constexpr int kShift = kIsFloat16 ? 7 : 4;
    constexpr uint32_t kFields = (0x8000 | 0x7f << kShift) * 0x00010001u;
    const auto both = [](float value) { return bit_cast<Pair<T>>(pack<T>(value, value)); };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // In two terms, or the scale's rounding would bias the whole block.
      const float stored = scale_of(scales, strip, half);
      const float scale =
          strip.scaling == Scaling::kWeights ? stored * (kRebias / kSumFactor) : kRebias;
      const Pair<T> high = both(scale), low = both(scale - float(high.x));
#pragma unroll
      for (int i = half; i < 4 * kMmaSteps; i += 2) {
        uint32_t extended;
        asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(extended) : "r"(bytes_of(i)));
        const auto value = bit_cast<Pair<T>>(extended << kShift & kFields);
        to[i / 4][i % 4] = bit_cast<uint32_t>(strip.scaling == Scaling::kProducts
                                                  ? __hmul2(value, high)
                                                  : __hfma2(value, high, __hmul2(value, low)));
      }
    }
  }
};

// FP8 [N,K] with aligned rows.
template <class T>
struct Float8 : Boxed<Float8<T>, kStripColumns, kBlockDepth>, BlockScaled<T> {
  static __device__ void load(const char* from, const char* scales, const Strip& strip,
                              Fragments& to) {
    BlockScaled<T>::expand(scales, strip, to, [&](int i) -> uint32_t {
      const char* vector = from + Float8::offset(fragment_column(i % 2), i / 4);
      return reinterpret_cast<const uint16_t*>(vector)[i / 2 % 2 * 4 + lane_index() % 4];
    });
  }
};

// FP8 [N,K] as Hopper's FP8 tensor cores read it, 128 inputs deep, for tokens that are FP8 too.
template <class T>
struct Float8Direct : Boxed<Float8Direct<T>, kStripColumns, kFloat8Block>,
                      BlockScaled<T, kFloat8Block> {};

// FP8 [N,K] of any size and address. What follows a row's end is finite, and meets zeros.
template <class T>
struct Float8Unaligned : Unaligned<Float8<T>>, BlockScaled<T> {
  using Base = Unaligned<Float8<T>>;

  static __device__ void load(const char* from, const char* scales, const Strip& strip,
                              Fragments& to) {
    BlockScaled<T>::expand(scales, strip, to, [&](int i) {
      const int column = fragment_column(i % 2);
      const auto* pair = reinterpret_cast<const uint8_t*>(from) + column * Base::kPitch +
                         Base::locate(strip).skip(column) + i / 2 * 8 + lane_index() % 4 * 2;
      return pair[0] | uint32_t(pair[1]) << 8;
    });
  }
};

// Expanding a block for a few rows is so quick that handing it through the pipeline would take as
// long. This packs as many blocks into a stage as make it the size of a 16-bit one.
template <class Format>
struct FewRows : Format {};

template <class Format>
inline constexpr int kBlocksPerStage<FewRows<Format>> =
    Plain<typename Format::Element>::kStripBytes / Format::kStripBytes;

}  // namespace moe::cuda
