// From a panel's float32 sums to 16-bit outputs. mma.sync and wgmma lay their sums out alike.
#pragma once

#include "cuda/ffn/activation.cuh"
#include "cuda/ffn/formats.cuh"

namespace moe::cuda {

// sums[strip][4*g + 2*half + i] is for column fragment_column(half) and row 8*g + 2*(lane%4) + i.
template <int kRows>
using Sums = float[kStrips][kRows / 2];

// Called before the main loop, so that the epilogue does not wait for DRAM.
template <class Format>
__device__ __forceinline__ void prefetch_scale_and_bias(const Product& product, int expert,
                                                        int panel) {
  const Projection& weights = product.weights;
  const bool scaled = Format::has_column_scales(weights);
  if (!scaled && !weights.bias) return;
  const int column = product.strip_column(panel, lane_index() % kStrips) + fragment_column(0);
  const int inside = min(column, int(weights.outputs) - 1);
  if constexpr (Format::kScaled) {
    if (scaled) prefetch(Format::column_scale(weights, expert, inside));
  }
  if (weights.bias)
    prefetch(static_cast<const uint16_t*>(weights.bias) + expert * weights.outputs + inside);
}

template <class Format, int kRows>
__device__ __forceinline__ void scale_and_add_bias(const Product& product, int expert, int panel,
                                                   Sums<kRows>& sums) {
  using T = typename Format::Element;
  const Projection& weights = product.weights;
  const bool scaled = Format::has_column_scales(weights);
  if (!scaled && !weights.bias && Format::kSumFactor == 1.0f) return;
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const int strip = i / 2, half = i % 2;
    const int column = product.strip_column(panel, strip) + fragment_column(half);
    const int inside = min(column, int(weights.outputs) - 1);
    float scale = Format::kSumFactor;
    if constexpr (Format::kScaled) {
      if (scaled) scale = *Format::column_scale(weights, expert, inside);
    }
    const float bias =
        weights.bias ? float(static_cast<const T*>(weights.bias)[expert * weights.outputs + inside])
                     : 0.0f;
#pragma unroll
    for (int j = 0; j < kRows / 4; ++j) {
      float& sum = sums[strip][j / 2 * 4 + 2 * half + j % 2];
      sum = sum * scale + bias;
    }
  }
}

// A panel's output is one or two boxes, 64 columns wide. For each 8 rows of a box, a warp holds
// two 8x8 pieces, transposed: a lane has column lane/4 of rows 2*(lane%4) and the next.
template <Epilogue kEpilogue>
struct Output {
  static constexpr int kBoxes = kEpilogue == Epilogue::kLinear ? kStrips : 1;

  static __device__ int box_column(int panel, int box) {
    return (panel * kBoxes + box) * kStripColumns;
  }

  // Which eighth of the box's columns this warp's piece covers.
  static __device__ int vector_of(int piece) {
    return kEpilogue == Epilogue::kSwigluOai ? 4 * piece + warp_of_panel()
                                             : 2 * warp_of_panel() + piece;
  }

  template <class T, int kCount>
  static __device__ __forceinline__ uint32_t piece(const float (&sums)[kStrips][kCount], int box,
                                                   int row_group, int piece) {
    float values[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int low = 4 * row_group + i, at = low + 2 * piece;
      if constexpr (kEpilogue == Epilogue::kLinear) values[i] = sums[box][at];
      if constexpr (kEpilogue == Epilogue::kSwiglu) values[i] = swiglu(sums[0][at], sums[1][at]);
      if constexpr (kEpilogue == Epilogue::kSwigluOai) {
        values[i] = from_interleaved(sums[piece][low], sums[piece][low + 2]);
      }
    }
    return pack<T>(values[0], values[1]);
  }

 private:
  // The warp's 16 columns alternate gate and up. Two exchanges bring output c to the lanes of
  // column c.
  static __device__ float from_interleaved(float low_half, float high_half) {
    const int lane = lane_index();
    const bool holds_up = lane / 4 % 2, wants_high = lane >= 16;
    const int gate_lane = lane / 4 % 4 * 8 + lane % 4, up_lane = gate_lane + 4;
    const float a =
        __shfl_sync(kAllLanes, holds_up ? high_half : low_half, wants_high ? up_lane : gate_lane);
    const float b =
        __shfl_sync(kAllLanes, holds_up ? low_half : high_half, wants_high ? gate_lane : up_lane);
    return wants_high ? swiglu_oai(b, a) : swiglu_oai(a, b);
  }
};

// Calls body(Output<epilogue>{}).
template <class Body>
__device__ __forceinline__ void with_output(Epilogue epilogue, Body body) {
  if (epilogue == Epilogue::kLinear) return body(Output<Epilogue::kLinear>{});
  if (epilogue == Epilogue::kSwiglu) return body(Output<Epilogue::kSwiglu>{});
  body(Output<Epilogue::kSwigluOai>{});
}

}  // namespace moe::cuda
