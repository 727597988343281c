// The router's GEMM for a long batch, on any GPU and for any type, size and alignment.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/routing/router_gemm/long_tile.cuh"

namespace moe::cuda::router {

inline constexpr int kPortableTokens = 64;
template <class T>
inline constexpr int kPortableBlocks = sizeof(T) == 2 ? 3 : 2;  // that a multiprocessor can hold

template <class T>
struct RowMajor {
  const T* data;
  int64_t rows;
  int columns;

  // Starts to copy 64 by 64 values to place(row, byte), with zeros past the matrix's edges.
  template <class Place>
  __device__ __forceinline__ void copy_square(int64_t first_row, int first_column,
                                              Place place) const {
    constexpr int kSide = kPieceInputs, kSize = Vector<T>::kSize;
    constexpr int kAcross = kSide / kSize, kDown = kLongThreads / kAcross;
    const int top = threadIdx.x / kAcross, left = threadIdx.x % kAcross * kSize;
    const int columns_left = columns - first_column - left;
    const int rows_left = columns_left > 0 ? min(rows - first_row, int64_t{kSide}) - top : 0;
    const T* from = data + (first_row + top) * columns + first_column + left;
    if (is_vector_aligned(data, columns * sizeof(T))) {
#pragma unroll
      for (int row = 0; row < kSide; row += kDown, from += int64_t{kDown} * columns)
        copy_vector_async(place(top + row, left * sizeof(T)), from, row < rows_left);
    } else {
#pragma unroll 4
      for (int row = 0; row < kSide; row += kDown, from += int64_t{kDown} * columns) {
        *reinterpret_cast<Vector<T>*>(place(top + row, left * sizeof(T))) =
            load_values<T, kSize, false>(from, row < rows_left ? columns_left : 0);
      }
    }
  }
};

template <class T>
struct PortableStage {
  WeightBoxes weights;
  T tokens[kPortableTokens][kPieceInputs + kStepInputs];  // padded, to spread rows over the banks

  __device__ __forceinline__ void fill(const Problem& p,
                                       const Tile<kLongExperts, kPortableTokens>& tile, int piece) {
    const int input = tile.first_input + piece * kPieceInputs;
    const RowMajor<T> x{static_cast<const T*>(p.x), p.logits.tokens, p.hidden};
    x.copy_square(tile.first_token, input,
                  [&](int row, int byte) { return reinterpret_cast<char*>(tokens[row]) + byte; });

    const Gate& gate = p.gates[tile.gate];
    const auto place = [&](int row, int byte) { return weights + offset_in_boxes(row, byte); };
    with_format<T>(gate, [&](auto format) {
      using W = typename decltype(format)::Weight;
      const W* data = static_cast<const W*>(gate.weights);
      if constexpr (format.kIsKMajor) {
        RowMajor<W>{data, gate.experts, p.hidden}.copy_square(tile.first_expert, input, place);
      } else {
        RowMajor<W>{data, p.hidden, gate.experts}.copy_square(input, tile.first_expert, place);
      }
    });
    __pipeline_commit();
  }

  __device__ __forceinline__ RowPiece<T> read_tokens(int first) const {
    RowPiece<T> piece;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      piece.runs[step] = *reinterpret_cast<const typename RowPiece<T>::Run*>(
          tokens[first + lane_index() / 4] + first_input_of<kMmaRun>(step));
    }
    return piece;
  }
};

// One stage fills while the other is multiplied.
template <class T>
__global__ void __launch_bounds__(kLongThreads, kPortableBlocks<T>)
    portable_router_kernel(const __grid_constant__ Problem p) {
  extern __shared__ Vector<float> shared_memory[];
  auto* stages = reinterpret_cast<PortableStage<T>*>(shared_memory);
  const Tile<kLongExperts, kPortableTokens> tile(p);
  await_inputs();
  admit_next_kernel();

  Accumulators<kPortableTokens> sums = {};
  stages[0].fill(p, tile, 0);
#pragma unroll 1
  for (int piece = 0; piece < tile.pieces; ++piece) {
    __pipeline_wait_prior(0);
    __syncthreads();
    if (piece + 1 < tile.pieces) stages[(piece + 1) % 2].fill(p, tile, piece + 1);

    const PortableStage<T>& stage = stages[piece % 2];
    WeightPiece loaded;
    with_format<T>(p.gates[tile.gate], [&](auto format) {
      loaded = read_weights<decltype(format), kMmaRun>(stage.weights);
    });
    const bool has_lower_terms = __any_sync(kAllLanes, loaded.has_lower_terms<T>());
    with_terms<T>(loaded, has_lower_terms, [&](const auto& weights) {
      constexpr int kParts = 4;  // independent chains of mma
#pragma unroll
      for (int first = 0; first < kPortableTokens; first += kParts * kMmaTokens) {
        RowPiece<T> tokens[kParts];
#pragma unroll
        for (int i = 0; i < kParts; ++i) tokens[i] = stage.read_tokens(first + i * kMmaTokens);
        add_product(weights, tokens, sums.at + first / 2);
      }
    });
  }
  if (threadIdx.x == 0) p.next.fetch(blockIdx.x, gridDim.x);
  store_logits(p, tile, sums);
}

}  // namespace moe::cuda::router
