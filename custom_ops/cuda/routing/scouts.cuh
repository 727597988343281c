// Memory would idle from the logits until the experts' kernel starts. Spare blocks of the top-k
// kernel spend that time on the tokens' best experts: each finds one, sooner than the whole choice
// is made, and pulls a part of its first matrix into the L2.
#pragma once

#include "cuda/gpu.cuh"

namespace moe::cuda {

class Scouts {
 public:
  Scouts() = default;
  Scouts(const Choices& choices, const void* matrices, int64_t matrix_bytes)
      : choices_(choices),
        matrices_(static_cast<const char*>(matrices)),
        matrix_bytes_(matrix_bytes),
        experts_(std::min({ceil_div(kBytes, matrix_bytes), choices.slots(), kMostExperts})),
        blocks_each_(kBlocks / experts_),
        bytes_each_(std::min(matrix_bytes, kBytes / experts_) / blocks_each_) {}

  MOE_INLINE int blocks() const { return experts_ * blocks_each_; }
  int64_t bytes() const { return int64_t{blocks()} * bytes_each_; }

  // A scout wants the rank-th best expert of a token.
  __device__ unsigned token_of(unsigned scout) const {
    return scout / blocks_each_ % unsigned(choices_.tokens);
  }
  __device__ int rank_of(unsigned scout) const {
    return scout / blocks_each_ / unsigned(choices_.tokens);
  }

  __device__ void fetch(unsigned scout, int id) const {
    if (const int expert = choices_.local_expert(id); expert >= 0)
      PrefetchRange{matrices_ + expert * matrix_bytes_, blocks_each_ * bytes_each_}.fetch(
          scout % blocks_each_, blocks_each_);
  }

 private:
  // A kernel does not end until most of its prefetches are under way, so more would delay the rest.
  static constexpr int64_t kBytes = 5 << 20;
  static constexpr int64_t kMostExperts = 16;
  static constexpr int kBlocks = 48;

  Choices choices_;
  const char* matrices_ = nullptr;
  int64_t matrix_bytes_ = 0;
  unsigned experts_ = 0, blocks_each_ = 0, bytes_each_ = 0;
};

}  // namespace moe::cuda
