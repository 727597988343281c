// A stage of the pipeline: how it lies in shared memory, and how a warp reads its operands from it.
#pragma once

#include "cuda/ffn/formats/strip.cuh"
#include "cuda/ffn/sm80/tiles.cuh"
#include "cuda/mma_sync.cuh"

namespace moe::cuda::sm80 {

// Dense with its layout fixed. With nothing to decode, any warp can read any columns, and a stage
// can have fewer inputs than a k-block.
template <class T, bool kKMajor, int kInputs>
struct FixedDense : BoxStrips<FixedDense<T, kKMajor, kInputs>, kKMajor ? kStripColumns : kInputs,
                              2 * (kKMajor ? kInputs : kStripColumns)>,
                    DecoderDefaults<T> {
  static MOE_INLINE ByteMatrix matrix(const Projection& p) {
    return kKMajor ? ByteMatrix{p.outputs, 2 * p.inputs} : ByteMatrix{p.inputs, 2 * p.outputs};
  }
  static __device__ BoxOrigin origin(const Strip& strip) {
    const int input = strip.k_block * kInputs;
    return kKMajor ? BoxOrigin{strip.column, 2 * input} : BoxOrigin{input, 2 * strip.column};
  }
};

// The inputs in a stage.
template <class Decoder>
inline constexpr int kDepth = kBlockK;
template <class T, bool kKMajor, int kInputs>
inline constexpr int kDepth<FixedDense<T, kKMajor, kInputs>> = kInputs;

template <class Decoder>
__device__ __forceinline__ int stages_per_tile(const Gemm& gemm) {
  return ceil_div(unsigned(gemm.weights.inputs), kDepth<Decoder>);
}

template <class Decoder, class Shape>
struct alignas(kSwizzleBytes) Stage {
  using TokenBox = BoxStrips<void, Shape::kRows, 2 * kDepth<Decoder>>;

  char tokens[TokenBox::kStripBytes];
  char codes[Shape::kPanels * kStrips][Decoder::kStripBytes];
  char scales[Shape::kPanels * kStrips][std::max(Decoder::kScaleBytes, kVectorBytes)];
};

// A step is 16 inputs. In a swizzled row, that only flips bits of a place.
__device__ __forceinline__ unsigned at_step(unsigned place, int step) {
  return place ^ step * 2 * kMmaK;
}

// A warp's operands for one step.
template <class Shape>
using WeightOperands = uint32_t[kStrips][2 * Shape::kMmasAcross];

template <class T, class Shape, int kGroups>
struct Operands {
  uint32_t tokens[kGroups][4];
  WeightOperands<Shape> weights;

  __device__ __forceinline__ void multiply(typename Shape::Accumulators& accumulators) const {
    constexpr int kCount = kStrips * Shape::kMmasAcross;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int at = group % 2 ? kCount - 1 - i : i;  // to and fro, so that one operand stays
        const int strip = at / Shape::kMmasAcross, n = at % Shape::kMmasAcross;
        mma<T>(accumulators[group][strip][n].at, tokens[group], weights[strip] + 2 * n);
      }
    }
  }
};

template <class Decoder, class Shape>
class TokenReader {
  using Box = typename Stage<Decoder, Shape>::TokenBox;

 public:
  template <int kGroups>
  __device__ __forceinline__ void read(const char* tokens, int step,
                                       uint32_t (&to)[kGroups][4]) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      load_matrices(tokens + at_step(place_, step) + group * Shape::kGroupPitch * Box::kBoxBytes,
                    to[group]);
  }

 private:
  unsigned place_ = kept_in_register(
      Box::offset(WarpPart<Shape>{}.first_row() + lane_index() % 16, lane_index() / 16));
};

// with_read() calls body(read), where read(stage, k, step, operands) is for the tile's k-th stage.
// A decoder gives all the steps at once, and the compiler spreads its work among their products.
template <class Decoder, class Shape>
class WeightReader {
  static_assert(Shape::kWarpsDown == 1, "a decoder gives each warp its own 16 columns");

 public:
  static constexpr bool kDecodes = true;

  template <class Body>
  __device__ __forceinline__ void with_read(const Gemm& gemm, const Tile& tile, Body body) const {
    with_load<Decoder>(gemm.weights, [&](auto load) {
      Fragments decoded[kStrips];
      body([&](const Stage<Decoder, Shape>& stage, int k, int step, WeightOperands<Shape>& to) {
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
          const Strip strip{gemm.weights, tile.expert,
                            gemm.strip_column(tile.first_panel + panel_, i), k};
          const int index = panel_ * kStrips + i;
          if (step == 0) load({strip, stage.codes[index], stage.scales[index]}, decoded[i]);
#pragma unroll
          for (int r = 0; r < 4; ++r) to[i][r % 2 * 2 + r / 2] = decoded[i][step][r];
        }
      });
    });
  }

 private:
  int panel_ = Shape::kPanels == 1 ? 0 : uniform(WarpPart<Shape>{}.panel());
};

template <class T, bool kKMajor, int kInputs, class Shape>
class WeightReader<FixedDense<T, kKMajor, kInputs>, Shape> {
  using Decoder = FixedDense<T, kKMajor, kInputs>;

 public:
  static constexpr bool kDecodes = false;

  template <class Body>
  __device__ __forceinline__ void with_read(const Gemm&, const Tile&, Body body) const {
    body([&](const Stage<Decoder, Shape>& stage, int, int step, WeightOperands<Shape>& to) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
#pragma unroll
        for (int column = 0; column < Shape::kColumns; column += 16) {
          auto& pairs = reinterpret_cast<uint32_t (&)[4]>(to[i][column / 4]);
          if constexpr (kKMajor) {
            load_matrices(stage.codes[i] + at_step(place_, step) + column * Decoder::kBoxBytes,
                          pairs);
          } else {
            load_matrices<cute::SM75_U16x8_LDSM_T>(
                stage.codes[i] + (place_ ^ 2 * column) + step * kMmaK * Decoder::kBoxBytes, pairs);
          }
        }
      }
    });
  }

 private:
  // This lane's row in the ldmatrix for the warp's first 16 columns.
  static __device__ unsigned first_place(WarpPart<Shape> warp = {}) {
    const int lane = warp.lane(), column = warp.first_column() + lane / 16 * kMmaColumns;
    return warp.panel() * kStrips * Decoder::kStripBytes +
           (kKMajor ? Decoder::offset(column + lane % 8, lane / 8 % 2)
                    : Decoder::offset(lane % 16, column / kHalvesPerVector));
  }

  unsigned place_ = kept_in_register(first_place());
};

}  // namespace moe::cuda::sm80
