// int8 and int4 weights, with scales in the activations' type.
#pragma once

#include "cuda/ffn/formats/interleaved.cuh"

namespace moe::cuda {

template <uint32_t kWord>
static __device__ const uint4 kRepeated = {kWord, kWord, kWord, kWord};

template <class T, int kBits, int kGroups, bool kZeroPoints>
struct Integer : InterleavedStrips<Integer<T, kBits, kGroups, kZeroPoints>, kBits, kGroups>,
                 DecoderDefaults<T> {
  static constexpr const char* kName = kBits == 8     ? "int8"
                                       : kZeroPoints  ? "asymmetric int4"
                                       : kGroups == 2 ? "finely grouped int4"
                                                      : "int4";
  static constexpr int kZeroPointsAt = kGroups * kStripColumns * sizeof(T);
  static constexpr int kScaleBytes = kZeroPointsAt + kZeroPoints * kGroups * kStripColumns;

  static constexpr bool kHasStripScales = kGroups == 1;

  static __device__ float strip_scale(const StagedStrip& strip, int half) {
    return reinterpret_cast<const T*>(strip.scales)[fragment_column(half)];
  }

  // One scale for a whole column can be left to the epilogue, where it is free and exact.
  static MOE_INLINE bool has_column_scales(const Projection& p) {
    return (kGroups == 1 || kZeroPoints) && p.group_size >= p.inputs;
  }
  static MOE_INLINE bool scales_weights(const Projection& p) {
    return kZeroPoints || !has_column_scales(p);
  }
  static __device__ const T* column_scale(const Projection& p, int expert, int column) {
    return static_cast<const T*>(p.scale) + expert * p.outputs + column;
  }

  static __device__ __forceinline__ void copy_scales(char* to, const Strip& strip, int lane) {
    if (kZeroPoints && has_column_scales(strip.weights)) {
      // The main loop is there for the zero points, and scales by one.
      for (int i = 0; i < kZeroPointsAt / kVectorBytes; i += kScaleCopiers)
        copy_vector_async(to + (i + lane) * kVectorBytes, &kRepeated<kOne>);
    } else {
      Integer::template copy_groups<T>(to, strip.weights.scale, strip, lane);
    }
    if constexpr (kZeroPoints)
      Integer::template copy_groups<int8_t>(to + kZeroPointsAt, strip.weights.zero_point, strip,
                                            lane);
  }

  static __device__ __forceinline__ void load(const StagedStrip& strip, Fragments& to) {
    uint16_t scales[kGroups][2];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i)
      scales[i / 2][i % 2] = reinterpret_cast<const uint16_t*>(
          strip.scales)[i / 2 * kStripColumns + fragment_column(i % 2)];
    load_unscaled(strip, to);
#pragma unroll
    for (int i = 0; i < 4 * kMmaSteps; ++i) {
      uint32_t& pair = to[i / 4][i % 4];
      pair = multiply<T>(pair, spread<T>(scales[i / 4 * kGroups / kMmaSteps][i % 2], 0));
    }
  }

  static __device__ __forceinline__ void load_unscaled(const StagedStrip& strip, Fragments& to) {
    uint32_t zeros[kGroups] = {};
    if constexpr (kZeroPoints) {
      Integer::convert_groups(strip.scales + kZeroPointsAt, zeros, [](int8_t low, int8_t high) {
        return pack<T>(kUnitValue + kOffset + low, kUnitValue + kOffset + high);
      });
    }
    Integer::expand_codes(strip.codes, to, [&](uint32_t word, int place, int half, int group) {
      return expand(word >> place * kBits,
                    kZeroPoints ? spread<T>(zeros[group], half) : kUnit | kOffset * kBothHalves);
    });
  }

 private:
  static constexpr int kOffset = 1 << (kBits - 1);
  static constexpr uint32_t kOne = (Integer::kIsFloat16 ? 0x3c00 : 0x3f80) * kBothHalves;
  // The float whose last place is worth one. A code becomes its mantissa.
  static constexpr int kUnitValue = Integer::kIsFloat16 ? 1024 : 128;
  static constexpr uint32_t kUnit = (Integer::kIsFloat16 ? 0x6400 : 0x4300) * kBothHalves;

  static __device__ __forceinline__ uint32_t expand(uint32_t bits, uint32_t zero) {
    if constexpr (kBits == 4 || Integer::kIsFloat16) {
      return subtract<T>(mask_and_set<(2 * kOffset - 1) * kBothHalves, kUnit>(bits), zero);
    } else {
      // bfloat16 has room for seven bits. The eighth picks 128 or 256 as what to subtract.
      return subtract<T>(mask_and_set<(kOffset - 1) * kBothHalves, kUnit>(bits),
                         mask_and_set<kOffset * kBothHalves, kUnit, true>(bits));
    }
  }
};

template <class T>
using Int8 = Integer<T, 8, 1, false>;
template <class T>
using Int4 = Integer<T, 4, 1, false>;
template <class T>
using Int4InGroupsOf32 = Integer<T, 4, 2, false>;
template <class T>
using Int4WithZeroPoints = Integer<T, 4, 2, true>;

}  // namespace moe::cuda
