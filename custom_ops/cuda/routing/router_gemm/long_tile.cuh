// What the kernels for long batches share. Four warps have 64 experts, whose weights pass through
// shared memory as they are stored, a piece at a time, and become terms in registers.
#pragma once

#include "cuda/routing/router_gemm/piece.cuh"

namespace moe::cuda::router {

inline constexpr int kLongWarps = 4, kLongThreads = kLongWarps * kWarp;
inline constexpr int kLongExperts = kLongWarps * kWarpExperts;

// A piece of weights is square, so either layout is one or two boxes with TMA's 128-byte swizzle.
static_assert(kLongExperts == kPieceInputs);
inline constexpr int kBoxRowBytes = 128, kBoxBytes = kPieceInputs * kBoxRowBytes;
using WeightBoxes = char[2 * kBoxBytes];

__device__ __forceinline__ unsigned offset_in_boxes(unsigned row, unsigned byte) {
  return byte / kBoxRowBytes * kBoxBytes + row * kBoxRowBytes +
         (byte % kBoxRowBytes ^ row % 8 * kVectorBytes);
}

__device__ __forceinline__ int first_expert_of_thread() {
  return threadIdx.x / kWarp * kWarpExperts + first_expert_of_lane();
}

template <class Format, int kRun>
__device__ __forceinline__ WeightPiece read_weights(const WeightBoxes& boxes) {
  using W = typename Format::Weight;
  const auto at = [&](int row, int column) {
    return reinterpret_cast<const W*>(boxes + offset_in_boxes(row, column * sizeof(W)));
  };
  const int expert = first_expert_of_thread() % kLongExperts;  // a range that the compiler can use
  WeightPiece piece;
  if constexpr (Format::kIsKMajor) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneInputs / kRun; ++i) {
      const auto run = load_vector<W, kRun>(at(expert + i % 2, first_input_of<kRun>(i / 2)));
#pragma unroll
      for (int j = 0; j < kRun; ++j) piece.at[i % 2][i / 2 * kRun + j] = run.at[j];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kLaneInputs; ++i) {
      const auto pair = load_vector<W, 2>(at(first_input_of<kRun>(i / kRun) + i % kRun, expert));
      piece.at[0][i] = pair.at[0], piece.at[1][i] = pair.at[1];
    }
  }
  return piece;
}

template <int kTokens>
__device__ __forceinline__ void store_logits(const Problem& p,
                                             const Tile<kLongExperts, kTokens>& tile,
                                             const Accumulators<kTokens>& sums) {
  const Gate& gate = p.gates[tile.gate];
  const int expert = tile.first_expert + first_expert_of_thread();
  if (!gate.has_column(expert)) return;
  const int tokens = min(p.logits.tokens - tile.first_token, int64_t{kTokens});
  const float2 bias = {gate.bias_of(tile.split, expert), gate.bias_of(tile.split, expert + 1)};
  float* logits = p.logits.row(tile.split, tile.first_token) + gate.first_column + expert;
  sums.for_each_token([&](int token, float2 sum) {
    auto* to = reinterpret_cast<float2*>(logits + int64_t{token} * p.logits.pitch);
    sum.x += bias.x, sum.y += bias.y;
    if (token < tokens) *to = sum;
  });
}

}  // namespace moe::cuda::router
