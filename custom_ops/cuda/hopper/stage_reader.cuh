// A team's end of the weight and token pipes.
#pragma once

#include "cuda/hopper/ffn_layout.cuh"

namespace moe::cuda::hopper {

// Weights and tokens that have arrived, and are the team's until it releases them. FP8 tokens may
// have a residual as a second term, which has a place of its own in their pipe.
template <int kTerms>
struct Stage {
  const char* strips;
  const char* scales;
  const float* token_scales;
  const char* tokens[kTerms];
  uint64_t* empty[1 + kTerms];

  __device__ __forceinline__ void release() const {
    for (uint64_t* barrier : empty) ptx::mbarrier_arrive(barrier);
  }
};

template <class Format>
class StageReader {
 public:
  __device__ StageReader(const SharedMemory<Format>& memory, Member member)
      : memory_(memory),
        member_(member),
        weights_(memory.weight_pipe(member.team)),
        tokens_(memory.token_pipe()) {}

  template <int kTerms = 1>
  __device__ __forceinline__ Stage<kTerms> take() {
    const Pipe weights = weights_, first = tokens_;
    if (kTerms == 2) tokens_.advance();
    const Pipe last = tokens_;
    // Asked side by side, so that their latencies overlap.
    while (!(weights.is_full() & first.is_full() & (kTerms == 1 || last.is_full()))) continue;

    Stage<kTerms> stage{memory_.strips(member_.team, weights.stage()),
                        memory_.scales(member_.team, weights.stage()),
                        memory_.token_scales(first.stage()),
                        {memory_.tokens(first.stage())},
                        {weights.empty(), first.empty()}};
    stage.tokens[kTerms - 1] = memory_.tokens(last.stage());
    stage.empty[kTerms] = last.empty();
    weights_.advance();
    tokens_.advance();
    return stage;
  }

  __device__ int token_block_bytes() const { return memory_.token_block_bytes(); }

  // For a tile in which the team has no panel. One warp stands in for all, and not the first,
  // which may be busy reporting.
  __device__ void pass_tokens_by(const Product& product) {
    const int stages = token_stages_of<Format>(product);
    for (int stage = 0; stage < stages; ++stage, tokens_.advance()) {
      if (member_.warp != kTeamWarps - 1) continue;
      tokens_.wait_until_full();
      ptx::mbarrier_arrive(tokens_.empty(), kTeamWarps);
    }
    synchronize_team(member_.team);
  }

 private:
  const SharedMemory<Format>& memory_;
  Member member_;
  Pipe weights_;
  Pipe tokens_;
};

}  // namespace moe::cuda::hopper
