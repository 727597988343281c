// E2M1 weights, with a byte of scale for each 32 or 16.
#pragma once

#include "cuda/ffn/formats/interleaved.cuh"

namespace moe::cuda {

// A code's bits go to the sign and the lowest exponents of a T, which leaves it 2^126 (bfloat16) or
// 2^14 (float16) too small. Each decoder makes up for that in its own way.
template <class Decoder, class T, int kGroups>
struct Fp4 : InterleavedStrips<Decoder, 4, kGroups>, DecoderDefaults<T> {
  static constexpr int kScaleBytes = kGroups * kStripColumns;

  static MOE_INLINE bool scales_weights(const Projection&) { return true; }
  static __device__ __forceinline__ void copy_scales(char* to, const Strip& strip, int lane) {
    Fp4::template copy_groups<uint8_t>(to, strip.weights.scale, strip, lane);
  }

  static __device__ __forceinline__ void load(const StagedStrip& strip, Fragments& to) {
    uint32_t scales[kGroups];
    Fp4::convert_groups(strip.scales, scales,
                        [](uint8_t low, uint8_t high) { return Decoder::scale_pair(low, high); });
    Fp4::expand_codes(strip.codes, to, [&](uint32_t word, int place, int half, int group) {
      return multiply<T>(Decoder::rebias(expand(word, place)), spread<T>(scales[group], half));
    });
  }

  static __device__ __forceinline__ uint32_t rebias(uint32_t pair) { return pair; }

 private:
  static __device__ __forceinline__ uint32_t expand(uint32_t word, int place) {
    if constexpr (Fp4::kIsFloat16) {
      const uint32_t on_top = word << (12 - 4 * place);
      return (on_top & 0x8000 * kBothHalves) | (on_top >> 3 & 0x0e00 * kBothHalves);
    } else {
      // One product makes two copies of the code: one for its sign, and one for the rest.
      const int shift = place % 2 * 4;
      const uint32_t code = word >> place / 2 * 8 & (0xf << shift) * kBothHalves;
      return code * (0x1040 >> shift) & 0x81c0 * kBothHalves;
    }
  }
};

template <class T>
struct Mxfp4 : Fp4<Mxfp4<T>, T, 2> {
  static constexpr const char* kName = "MXFP4";

  // A scale is the exponent field of a float32 or bfloat16.
  static __device__ __forceinline__ uint32_t scale_pair(uint32_t low, uint32_t high) {
    return Mxfp4::kIsFloat16 ? pack<T>(__uint_as_float(low << 23), __uint_as_float(high << 23))
                             : low << 7 | high << 23;
  }

  // Scales have every exponent there is, so they cannot take this on.
  static __device__ __forceinline__ uint32_t rebias(uint32_t pair) {
    return multiply<T>(pair, both<T>(Mxfp4::kIsFloat16 ? 0x1p14f : 0x1p126f));
  }
};

// The scale does most of the rebias, and the epilogue the rest. A code times a scale has six
// significant bits, so the weights are exact.
template <class T>
struct Nvfp4 : Fp4<Nvfp4<T>, T, 4> {
  static constexpr const char* kName = "NVFP4";
  static constexpr float kAccumulatorScale = Nvfp4::kIsFloat16 ? 0x1p7f : 0x1p32f;

  static MOE_INLINE bool has_column_scales(const Projection&) { return true; }

  static __device__ __forceinline__ uint32_t scale_pair(uint32_t low, uint32_t high) {
    const uint32_t scales = E4m3As<T>::pair(low | high << 8);
    if constexpr (Nvfp4::kIsFloat16) {
      return multiply<T>(scales, both<T>(E4m3As<T>::kRebias * 0x1p14f / kAccumulatorScale));
    } else {
      return multiply<T>(multiply<T>(scales, both<T>(E4m3As<T>::kRebias)),
                         both<T>(0x1p126f / kAccumulatorScale));
    }
  }
};

}  // namespace moe::cuda
