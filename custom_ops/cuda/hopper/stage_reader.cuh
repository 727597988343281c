// A team's end of the weight and token pipes.
#pragma once

#include "cuda/hopper/ffn_layout.cuh"

namespace moe::cuda::hopper {

template <class Format>
class StageReader {
 public:
  __device__ StageReader(const SharedMemory<Format>& memory, Member member)
      : memory_(memory),
        member_(member),
        weights_(memory.weight_pipe(member.team)),
        tokens_(memory.token_pipe()) {}

  // Calls body(stage) once both have arrived, and releases them when it returns.
  template <class Body>
  __device__ __forceinline__ void for_each_stage(const Product& product, Body body) {
    const int stages = stages_of<Format>(product);
    int stage = 0;
    // If the loop could run no times, ptxas would serialise every wgmma in it.
#pragma unroll 1
    do {
      weights_.wait_until_full();
      tokens_.wait_until_full();
      body(stage);
      __syncwarp();
      weights_.release();
      tokens_.release();
      weights_.advance();
      tokens_.advance();
    } while (++stage < stages);
  }

  // For a tile in which the team has no panel. One warp stands in for all, and not the first,
  // which may be busy reporting.
  __device__ void pass_tokens_by(const Product& product) {
    const int stages = stages_of<Format>(product);
    for (int stage = 0; stage < stages; ++stage, tokens_.advance()) {
      if (member_.warp != kTeamWarps - 1) continue;
      tokens_.wait_until_full();
      tokens_.release(kTeamWarps);
    }
    synchronize_team(member_.team);
  }

  // What the current stage holds.
  __device__ const char* strip(int i) const {
    return memory_.strips(member_.team, weights_.stage()) + i * Format::kStripBytes;
  }
  __device__ const char* scales(int i) const {
    return memory_.scales(member_.team, weights_.stage()) + i * kScaleBytes;
  }
  __device__ const char* tokens(int block = 0) const {
    return memory_.tokens(tokens_.stage(), block);
  }
  __device__ const float* token_scales() const { return memory_.token_scales(tokens_.stage()); }

 private:
  const SharedMemory<Format>& memory_;
  Member member_;
  Pipe weights_;
  Pipe tokens_;
};

}  // namespace moe::cuda::hopper
