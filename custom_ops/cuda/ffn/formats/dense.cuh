// 16-bit weights, as [K,N] or [N,K].
#pragma once

#include "cuda/ffn/formats/strip.cuh"

namespace moe::cuda {

MOE_INLINE bool is_k_major(const Projection& p) { return p.layout == WeightLayout::kNK; }

// With aligned rows. Hopper's tensor cores read these strips from shared memory, in either layout.
template <class T>
struct Dense : BoxStrips<Dense<T>, 64, kSwizzleBytes>, DecoderDefaults<T> {
  static constexpr const char* kName = "dense";

  static MOE_INLINE ByteMatrix matrix(const Projection& p) {
    return is_k_major(p) ? ByteMatrix{p.outputs, 2 * p.inputs}
                         : ByteMatrix{p.inputs, 2 * p.outputs};
  }
  static __device__ BoxOrigin origin(const Strip& strip) {
    const int input = strip.k_block * kBlockK;
    return is_k_major(strip.weights) ? BoxOrigin{strip.column, 2 * input}
                                     : BoxOrigin{input, 2 * strip.column};
  }

  static __device__ __forceinline__ void load(const StagedStrip& strip, Fragments& to) {
    const int lane = lane_index();
    if (is_k_major(strip.weights)) {
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step)
        load_matrices(
            strip.codes + swizzled(16 * warp_of_group() + lane % 16, 2 * step + lane / 16),
            to[step]);
    } else {
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
        const int input = step * kMmaK + lane / 16 * 8 + lane % 8;
        load_matrices<cute::SM75_U16x8_LDSM_T>(
            strip.codes + swizzled(input, 2 * warp_of_group() + lane / 8 % 2), to[step]);
      }
    }
  }
};

// Of any size and address. What follows the end of an [N,K] row meets zeros.
template <class T>
struct DenseUnaligned : UnalignedStrips<Dense<T>>, DecoderDefaults<T> {
  static constexpr const char* kName = "unaligned dense";

  static __device__ __forceinline__ void load(const StagedStrip& strip, Fragments& to) {
    using Base = UnalignedStrips<Dense<T>>;
    const auto row = [&](int index) {
      return reinterpret_cast<const uint16_t*>(Base::staged_row(strip, index));
    };
    const int input = lane_index() % 4 * 2;
    if (is_k_major(strip.weights)) {
#pragma unroll
      for (int i = 0; i < 4 * kMmaSteps; ++i) {
        const uint16_t* pair = row(fragment_column(i % 2)) + input + i / 2 * 8;
        to[i / 4][i % 4] = pair[0] | uint32_t(pair[1]) << 16;
      }
    } else {
      const uint16_t *even = row(input) + fragment_column(0),
                     *odd = row(input + 1) + fragment_column(0);
#pragma unroll
      for (int i = 0; i < 4 * kMmaSteps; ++i) {
        const int offset = i / 2 * 8 * (Base::kPitch / 2) + i % 2 * 8;
        to[i / 4][i % 4] = even[offset] | uint32_t(odd[offset]) << 16;
      }
    }
  }
};

}  // namespace moe::cuda
