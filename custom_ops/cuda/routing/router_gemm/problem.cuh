// What the router's kernels are given.
//
// A logit is the sum over splits of H, of the sum over a split's pieces, of a piece's product. All
// kernels add in that order, so with the same splits they give the same bits.
#pragma once

#include "cuda/routing/routing.cuh"

namespace moe::cuda::router {

inline constexpr int kPieceInputs = 64;
inline constexpr int kWarpExperts = 16;  // weights are the M operand, and tokens the N operand

struct Gate {
  const void* weights;
  const float* bias;
  int experts;
  int first_column;  // of the logits
  bool is_float32;   // or of the tokens' type
  bool is_k_major;

  MOE_INLINE int element_bytes() const { return is_float32 ? 4 : 2; }
  int64_t row_bytes(int hidden) const {
    return int64_t{is_k_major ? hidden : experts} * element_bytes();
  }

  // The first split has the bias.
  __device__ float bias_of(int split, int expert) const {
    return bias && split == 0 && expert < experts ? bias[expert] : 0.0f;
  }

  // The logits are padded to whole vectors.
  __device__ bool has_column(int expert) const {
    return expert < round_up(experts, SplitLogits::kPerVector);
  }
};

template <class W, bool kKMajor>
struct GateFormat {
  using Weight = W;
  static constexpr bool kIsKMajor = kKMajor;
};

// Calls use(GateFormat), for tokens of type T.
template <class T, class Use>
__device__ __forceinline__ void with_format(const Gate& gate, Use use) {
  if (std::is_same_v<T, float> || gate.is_float32) {
    gate.is_k_major ? use(GateFormat<float, true>{}) : use(GateFormat<float, false>{});
  } else {
    gate.is_k_major ? use(GateFormat<T, true>{}) : use(GateFormat<T, false>{});
  }
}

struct Problem {
  const void* x;
  int hidden;
  Gate gates[2];                   // the router's, and the shared expert's if it has one
  int router_tiles, expert_tiles;  // the shared expert's gate has the last tile to itself
  int token_tiles;
  int pieces, split_pieces;
  SplitLogits logits;
  PrefetchRange next;

  int64_t blocks() const { return int64_t{expert_tiles} * logits.splits * token_tiles; }
};

// A block's part of the logits. Neighbouring blocks have the same tokens, for the L2's sake.
template <int kExperts, int kTokens>
struct Tile {
  int gate, first_expert;
  int split, first_input, pieces;
  int64_t first_token;

  __device__ explicit Tile(const Problem& p) {
    const unsigned tile = blockIdx.x % p.expert_tiles, rest = blockIdx.x / p.expert_tiles;
    gate = tile == p.router_tiles;
    first_expert = gate ? 0 : tile * kExperts;
    split = rest % p.logits.splits;
    first_input = split * p.split_pieces * kPieceInputs;
    pieces = min(p.split_pieces, p.pieces - split * p.split_pieces);
    first_token = int64_t{rest / p.logits.splits} * kTokens;
  }
};

}  // namespace moe::cuda::router
