// The router's GEMM for a short batch, where only latency counts. A block has 16 experts and a
// split, with a warp for each piece, so all weights are on their way to registers at once.
#pragma once

#include "cuda/routing/router_gemm/piece.cuh"

namespace moe::cuda::router {

inline constexpr int kShortTokens = 2 * kMmaTokens;
inline constexpr int kLeastShortWarps = 2;  // a thread for each vector of a tile's logits
inline constexpr int kMostShortWarps = 16;

// A lane's part of a piece of one row, as whole vectors: the L1 takes as long for half of one.
template <class T>
struct RowVectors {
  static constexpr int kCount = kLaneInputs / Vector<T>::kSize;
  Vector<uint32_t> at[kCount];

  static __device__ int first_input_of(int vector) {
    const int lane = lane_index() % 4, turn = sizeof(T) == 2 ? lane % 2 * 2 + lane / 2 : lane;
    return (4 * vector + turn) * Vector<T>::kSize;
  }

  // Zeros stand in for all but the first `inputs`.
  __device__ __forceinline__ void load(const T* piece, int inputs) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto* words = reinterpret_cast<const uint32_t*>(piece + first_input_of(i));
      at[i] = load_values<uint32_t, 4, true>(words, inputs - first_input_of(i));
    }
  }

  // A 16-bit vector has two runs of one step, so neighbouring lanes trade a run each.
  __device__ __forceinline__ RowPiece<T> ordered() const {
    auto piece = bit_cast<RowPiece<T>>(*this);
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        uint32_t &first = piece.runs[i / 2 * 2].at[i % 2],
                 &second = piece.runs[i / 2 * 2 + 1].at[i % 2];
        const bool is_odd = lane_index() % 2;
        const uint32_t traded = __shfl_xor_sync(kAllLanes, is_odd ? first : second, 1);
        first = is_odd ? traded : first, second = is_odd ? second : traded;
      }
    }
    return piece;
  }
};

// Past the last expert or input it reads the last ones again, so its loads need no tests.
template <class Format>
__device__ __forceinline__ WeightPiece load_weights(const Gate& gate, int hidden, int input,
                                                    int expert) {
  using W = typename Format::Weight;
  const W* weights = static_cast<const W*>(gate.weights);
  WeightPiece piece;
  if constexpr (Format::kIsKMajor) {
    using Row = RowVectors<W>;
    Row rows[2];
#pragma unroll
    for (int i = 0; i < 2 * Row::kCount; ++i) {
      const W* from = weights + int64_t{min(expert + i % 2, gate.experts - 1)} * hidden +
                      min(input + Row::first_input_of(i / 2), hidden - Vector<W>::kSize);
      rows[i % 2].at[i / 2] = load_vector<uint32_t, 4>(reinterpret_cast<const uint32_t*>(from));
    }
    const RowPiece<W> ordered[] = {rows[0].ordered(), rows[1].ordered()};
#pragma unroll
    for (int i = 0; i < 2 * kLaneInputs; ++i) piece.at[i % 2][i / 2] = ordered[i % 2][i / 2];
  } else {
#pragma unroll
    for (int i = 0; i < kLaneInputs; ++i) {
      const int run = min(input + first_input_of<kMmaRun>(i / kMmaRun), hidden - kMmaRun);
      const auto pair = load_vector<W, 2>(weights + int64_t{run + i % kMmaRun} * gate.experts +
                                          min(expert, gate.experts - 2));
      piece.at[0][i] = pair.at[0], piece.at[1][i] = pair.at[1];
    }
  }
  return piece;
}

__device__ __forceinline__ Vector<float>& operator+=(Vector<float>& sum, Vector<float> other) {
#pragma unroll
  for (int i = 0; i < sum.kSize; ++i) sum.at[i] += other.at[i];
  return sum;
}

// A warp's products, in shared memory.
template <int kTokens>
union ShortProducts {
  float2 pairs[kTokens][kWarpExperts / 2];
  Vector<float> vectors[kTokens * kWarpExperts / 4];
};

// A block takes every token_tiles-th tile of tokens. The smallest tile is for batches that fit in
// one: without the loop, a warp multiplies its first terms while it cuts the rest.
template <class T, int kTokens>
__global__ void __launch_bounds__(kMostShortWarps* kWarp)
    short_router_kernel(const __grid_constant__ Problem p, PrefetchRange router) {
  constexpr int kParts = kTokens / kMmaTokens;
  extern __shared__ Vector<float> shared_memory[];
  auto* pieces = reinterpret_cast<ShortProducts<kTokens>*>(shared_memory);
  const Tile<kWarpExperts, kTokens> tile(p);
  const Gate gate = p.gates[tile.gate];
  const int warp = threadIdx.x / kWarp, input = tile.first_input + warp * kPieceInputs;
  const int stride = p.token_tiles * kTokens;
  int tokens_left = p.logits.tokens - tile.first_token;
  if (threadIdx.x == 0) router.fetch(blockIdx.x, gridDim.x);

  // In the end, each of the first threads adds up the pieces of one vector of logits.
  constexpr int kAcross = kWarpExperts / SplitLogits::kPerVector;
  const int row = threadIdx.x / kAcross;
  const int expert = tile.first_expert + threadIdx.x % kAcross * SplitLogits::kPerVector;
  const bool adds = row < kTokens && gate.has_column(expert);
  float* logits = p.logits.row(tile.split, tile.first_token + row) + gate.first_column + expert;

  const T* x =
      static_cast<const T*>(p.x) + (tile.first_token + lane_index() / 4) * p.hidden + input;
  RowVectors<T> rows[kParts];
  const auto load_rows = [&](int tokens) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const bool exists = part * kMmaTokens + lane_index() / 4 < tokens;
      rows[part].load(x + part * kMmaTokens * p.hidden, exists ? p.hidden - input : 0);
    }
    x += int64_t{stride} * p.hidden;
  };

  WeightPiece piece;
  with_format<T>(gate, [&](auto format) {
    await_inputs();  // only now, so that the branch is behind us
    admit_next_kernel();
    load_rows(tokens_left);
    piece = load_weights<decltype(format)>(gate, p.hidden, input,
                                           tile.first_expert + first_expert_of_lane());
  });
  Vector<float> bias;
#pragma unroll
  for (int i = 0; i < bias.kSize; ++i) bias.at[i] = gate.bias_of(tile.split, expert + i);
  const bool has_lower_terms = __any_sync(kAllLanes, piece.has_lower_terms<T>());
  // Our own weights have arrived, so this cannot delay them.
  if (threadIdx.x == blockDim.x - 1) p.next.fetch(blockIdx.x, gridDim.x);

  // Warps may take different branches here, which __syncthreads() would not allow.
  with_terms<T>(piece, has_lower_terms, [&](const auto& weights) {
#pragma unroll 1
    while (true) {
      RowPiece<T> tokens[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) tokens[part] = rows[part].ordered();
      Accumulators<kTokens> products = {};
      add_product(weights, tokens, products.at);
      const bool is_last = kTokens == kMmaTokens || tokens_left <= stride;
      if (!is_last) load_rows(tokens_left - stride);
      products.for_each_token([&](int token, float2 pair) {
        pieces[warp].pairs[token][first_expert_of_lane() / 2] = pair;
      });
      __barrier_sync(0);

      if (adds && row < tokens_left) {
        Vector<float> sum = {};
#pragma unroll 4
        for (int i = 0; i < tile.pieces; ++i) sum += pieces[i].vectors[threadIdx.x];
        *reinterpret_cast<Vector<float>*>(logits) = sum += bias;
      }
      if (is_last) return;
      tokens_left -= stride, logits += int64_t{stride} * p.logits.pitch;
      __barrier_sync(0);
    }
  });
}

}  // namespace moe::cuda::router
