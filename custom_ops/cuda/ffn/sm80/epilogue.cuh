// The epilogue. It stores straight from registers, since the stages already hold the next tile.
#pragma once

#include "cuda/ffn/epilogue.cuh"
#include "cuda/ffn/sm80/tiles.cuh"

namespace moe::cuda::sm80 {

template <class Decoder, class Shape>
class Epilogue {
  using T = typename Decoder::Element;
  using Accumulators = typename Shape::Accumulators;
  using Group = typename Shape::GroupAccumulators;
  static constexpr int kAcross = Shape::kMmasAcross;

 public:
  __device__ Epilogue(const Gemm& gemm, const Tile& tile)
      : gemm_(gemm), tile_(tile), panel_(tile.first_panel + warp_.panel()) {}

  __device__ __forceinline__ void prefetch() const {
    const int strip = warp_.thread / kStripColumns % kStrips, inside = warp_.thread % kStripColumns;
    ColumnTerms<Decoder>::prefetch(gemm_.weights, tile_.expert,
                                   gemm_.strip_column(panel_, strip) + inside);
  }

  __device__ __forceinline__ void store(Accumulators& accumulators, int groups) const {
    if (ColumnTerms<Decoder>::are_needed(gemm_.weights)) scale_and_add_bias(accumulators);
    if (Decoder::kIsFloat16 && gemm_.row_scales) scale_rows(accumulators);

    const bool is_whole = (panel_ + 1) * gemm_.outputs_per_panel() <= gemm_.output_columns();
    if (is_whole && !gemm_.activates) {
#pragma unroll
      for (int group = 0; group < Shape::kGroups; ++group)
        if (group < groups) store_panel<true>(accumulators[group], group);
    } else if (is_whole && is_plain_swiglu(gemm_.activation)) {
#pragma unroll
      for (int group = 0; group < Shape::kGroups; ++group)
        if (group < groups) store_swiglu(accumulators[group], group);
    } else {
      // Unrolled, all the other cases would be longer than the rest of the kernel.
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        Group values;
        with_row_count<1, Shape::kGroups - 1, 0>(group, [&](auto constant) {
          memcpy(values, accumulators[constant.value], sizeof(values));
        });
        store_in_any_case(values, group);
      }
    }
  }

 private:
  __device__ int row_of(int group, int half) const {
    return warp_.first_row() + group * Shape::kGroupPitch + 8 * half + warp_.lane() / 4;
  }

  __device__ __forceinline__ void scale_and_add_bias(Accumulators& accumulators) const {
#pragma unroll
    for (int i = 0; i < kStrips * kAcross * 2; ++i) {
      const int strip = i / (2 * kAcross), n = i / 2 % kAcross;
      const int inside = warp_.first_column() + n * kMmaColumns + warp_.lane() % 4 * 2 + i % 2;
      const ColumnTerms<Decoder> terms(gemm_.weights, tile_.expert,
                                       gemm_.strip_column(panel_, strip) + inside);
#pragma unroll
      for (int row = 0; row < 2 * Shape::kGroups; ++row) {
        float& value = accumulators[row / 2][strip][n].at[row % 2 * 2 + i % 2];
        value = value * terms.scale() + terms.bias();
      }
    }
  }

  __device__ __forceinline__ void scale_rows(Accumulators& accumulators) const {
#pragma unroll
    for (int row = 0; row < 2 * Shape::kGroups; ++row) {
      const float scale =
          gemm_.row_scales[tile_.first_row + min(row_of(row / 2, row % 2), tile_.rows - 1)];
#pragma unroll
      for (int i = 0; i < kStrips * kAcross * 2; ++i)
        accumulators[row / 2][i / (2 * kAcross)][i / 2 % kAcross].at[row % 2 * 2 + i % 2] *= scale;
    }
  }

  __device__ __forceinline__ void store_swiglu(const Group& values, int group) const {
    store_strip<true>(group, panel_, [&](int n, int i) {
      return activate(formulas::Swiglu{}, gemm_.activation, values[0][n].at[i], values[1][n].at[i]);
    });
  }

  __device__ __forceinline__ void store_in_any_case(Group& values, int group) const {
    const bool is_interleaved =
        gemm_.is_gated() && gemm_.activation.layout == GateLayout::kInterleaved;
    if (gemm_.activates) {
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        const Vector<float> a = values[0][n], b = values[1][n];
        if (is_interleaved) {  // a lane has one output of each strip, and [2*half + strip] gets it
          values[0][n] = {a.at[0], b.at[0], a.at[2], b.at[2]};
          values[1][n] = {a.at[1], b.at[1], a.at[3], b.at[3]};
        }
        activate_in_place(gemm_.activation, values[0][n], values[1][n]);
      }
    }

    if (is_interleaved) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int gate = (panel_ * kStrips + i % 2) * kStripColumns + warp_.first_column();
        store_row<false>(row_of(group, i / 2), gate / 2,
                         [&](int n) { return bit_cast<uint16_t>(T(values[0][n].at[i])); });
      }
    } else if (gemm_.is_gated()) {
      store_strip<false>(group, panel_, [&](int n, int i) { return values[0][n].at[i]; });
    } else {
      store_panel<false>(values, group);
    }
  }

  template <bool kIsWhole>
  __device__ __forceinline__ void store_panel(const Group& values, int group) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      store_strip<kIsWhole>(group, panel_ * kStrips + strip,
                            [&](int n, int i) { return values[strip][n].at[i]; });
  }

  // Stores value_of(n, i) in the place of each accumulator, in that strip of the output.
  template <bool kIsWhole, class ValueOf>
  __device__ __forceinline__ void store_strip(int group, int strip, ValueOf value_of) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_row<kIsWhole>(
          row_of(group, half), strip * kStripColumns + warp_.first_column(),
          [&](int n) { return pack<T>(value_of(n, 2 * half), value_of(n, 2 * half + 1)); });
    }
  }

  // Four lanes have a row, and word_of(n) is its word 4*n + lane%4. Neighbours swap words, so that
  // each stores two at once. Zeros follow the output's last column, unless the panel is whole.
  template <bool kIsWhole, class WordOf>
  __device__ __forceinline__ void store_row(int row, int first_column, WordOf word_of) const {
    using Word = decltype(word_of(0));
    constexpr int kPerWord = sizeof(Word) / sizeof(T);
    const int lane = warp_.lane() % 4, is_odd = lane % 2;
    const auto padded_word = [&](int n) -> Word {
      const int left = gemm_.output_columns() - first_column - (4 * n + lane) * kPerWord;
      return word_of(n) & (kIsWhole || left > 1 ? 0xffffffff : left == 1 ? 0xffff : 0);
    };
    const int byte = first_column * sizeof(T) + (lane + 3 * is_odd) * sizeof(Word);
    char* to = gemm_.output.data + row_offset(tile_.first_row + row, gemm_.output.pitch) + byte;
#pragma unroll
    for (int n = 0; n < kAcross; n += 2) {
      const Word low = padded_word(n), high = padded_word(n + 1);
      const Word swapped = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
      const int further = 4 * n * sizeof(Word);
      if (row < tile_.rows && (kIsWhole || byte + further < int(gemm_.output.pitch)))
        *reinterpret_cast<Vector<Word, 2>*>(to + further) = {is_odd ? swapped : low,
                                                             is_odd ? high : swapped};
    }
  }

  const Gemm& gemm_;
  const Tile tile_;
  const WarpPart<Shape> warp_ = {};
  const int panel_;
};

}  // namespace moe::cuda::sm80
