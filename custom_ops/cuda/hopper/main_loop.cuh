// A team's way through the inputs of one panel, a stage at a time.
#pragma once

#include "cuda/ffn/epilogue.cuh"
#include "cuda/ffn/mma_sync.cuh"
#include "cuda/hopper/ffn_layout.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace moe::cuda::hopper {

template <class Format>
class MainLoop {
 public:
  static constexpr int kRows = kMostRows<Format>;

  __device__ MainLoop(const SharedMemory<Format>& memory, Member member)
      : memory_(memory), team_(member.team), stands_in_(member.warp == kTeamWarps - 1), weights_(memory.weight_pipe(member.team)), tokens_(memory.token_pipe()) {}

  // `meanwhile` is called at moments when the warp would otherwise wait for the tensor cores.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply(const Product& product, const Tile& tile, int panel,
                                           Sums<kRows>& sums, Meanwhile meanwhile) {
    const auto expand = [&](int strip, int block, Fragments& to) {
      if constexpr (kExpands) {
        Format::load(strip_in_stage(strip), scales_in_stage(strip), strip_of<Format>(product, tile.expert, panel, strip, block), to);
      }
    };
    if (kExpands && tile.rows <= kFewRows) {
      clear<kFewRows>(sums);
      return for_each_stage(product, [&](int block) {
        Fragments weights[kStrips];
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) expand(strip, block, weights[strip]);
        multiply_rows<T, kFewRows>(weights, memory_.tokens(tokens_.stage()), tile.rows, sums);
      });
    }

    with_row_count<kRowGranule, kRows, kExpands ? kFewRows + kRowGranule : kRowGranule>(tile.rows, [&](auto rows) {
      using Mma = Wgmma<std::conditional_t<Format::kFloat8Inputs, cute::float_e4m3_t, T>, rows.value>;
      if constexpr (Format::kFloat8Inputs) clear<rows.value>(sums);
      for (auto& strip : sums) Mma::pin(strip);
      for_each_stage(product, [&](int block) {
        if constexpr (Format::kFloat8Inputs) {
          multiply_float8<Mma, rows.value>(sums);
        } else {
          if constexpr (kExpands) {
            start_from_registers<Mma>(expand, block, sums);
          } else {
            start_from_shared_memory<Mma>(block, sums);
          }
          if (block > 0) meanwhile();
          cute::warpgroup_wait<0>();
        }
      });
      for (auto& strip : sums) Mma::pin(strip);
    });
  }

  // For a tile in which the team has no panel. One warp stands in for all, and not the first,
  // which may be busy reporting.
  __device__ void pass_tokens_by(const Product& product) {
    const int blocks = product.blocks();
    for (int block = 0; block < blocks; ++block, tokens_.advance()) {
      if (!stands_in_) continue;
      tokens_.wait_until_full();
      tokens_.release(kTeamWarps);
    }
    synchronize_team(team_);
  }

 private:
  using T = typename Format::Element;
  static constexpr bool kExpands = !kIsPlain<Format> && !Format::kFloat8Inputs;
  static constexpr int kFewRows = 32;
  // Each row count is a loop of its own. Where they are long, there are fewer.
  static constexpr int kRowGranule = kIsPlain<Format> ? kRowStep : 2 * kRowStep;

  __device__ const char* strip_in_stage(int strip) const { return memory_.strips(team_, weights_.stage()) + strip * Format::kStripBytes; }
  __device__ const char* scales_in_stage(int strip) const { return memory_.scales(team_, weights_.stage()) + strip * kScaleBytes; }

  template <int kUsedRows>
  static __device__ __forceinline__ void clear(Sums<kRows>& sums) {
#pragma unroll
    for (int i = 0; i < kStrips * kUsedRows / 2; ++i) sums[i % kStrips][i / kStrips] = 0.0f;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_stage(const Product& product, Body body) {
    const int blocks = product.blocks();
    int block = 0;
    // If the loop could run no times, ptxas would serialise every wgmma in it.
#pragma unroll 1
    do {
      weights_.wait_until_full();
      tokens_.wait_until_full();
      body(block);
      __syncwarp();
      weights_.release();
      tokens_.release();
      weights_.advance();
      tokens_.advance();
    } while (++block < blocks);
  }

  template <class Mma>
  __device__ __forceinline__ void start_from_shared_memory(int block, Sums<kRows>& sums) const {
    const uint64_t weights = describe(strip_in_stage(0)), tokens = describe(memory_.tokens(tokens_.stage()));
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kMmaSteps * kStrips; ++i) {
      const int step = i / kStrips, strip = i % kStrips;
      Mma::run(weights + (strip * kMmaSteps + step) * kStepAcrossRows, tokens + step * kStepAlongRows, sums[strip], block > 0 || step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // The second strip is expanded while the tensor cores work on the first.
  template <class Mma, class Expand>
  __device__ __forceinline__ void start_from_registers(Expand expand, int block, Sums<kRows>& sums) const {
    const uint64_t tokens = describe(memory_.tokens(tokens_.stage()));
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Fragments weights;
      expand(strip, block, weights);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
        Mma::run(weights[step], tokens + step * kStepAlongRows, sums[strip], block > 0 || step > 0);
      }
      cute::warpgroup_commit_batch();
    }
  }

  // A stage is one block of scales. Its products are summed apart, then scaled and added in float32,
  // while the other team has the tensor cores.
  template <class Mma, int kUsedRows>
  __device__ __forceinline__ void multiply_float8(Sums<kRows>& sums) const {
    const uint64_t tokens = describe(memory_.tokens(tokens_.stage()));
    const auto* token_scales = reinterpret_cast<const float2*>(memory_.token_scales(tokens_.stage())) + lane_index() % 4;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      float products[kUsedRows / 2];
      const uint64_t weights = describe(strip_in_stage(strip));
      Mma::pin(products);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
        Mma::run(weights + step * kStepAlongRows, tokens + step * kStepAlongRows, products, step > 0);
      }
      cute::warpgroup_commit_batch();
      const float weight_scale = *reinterpret_cast<const float*>(scales_in_stage(strip));
      // As many as there are registers for are fetched before the wait.
      constexpr int kGroups = kUsedRows / kRowStep, kEarly = std::min(kGroups, 6);
      float2 scales[kGroups];
      const auto fetch = [&](int group) {
        const float2 pair = token_scales[4 * group];
        scales[group] = {pair.x * weight_scale, pair.y * weight_scale};
      };
#pragma unroll
      for (int group = 0; group < kEarly; ++group) fetch(group);
      cute::warpgroup_wait<0>();
      Mma::pin(products);
#pragma unroll
      for (int i = 0; i < kUsedRows / 2; ++i) {
        if (i % 4 == 0 && i / 4 + kEarly < kGroups) fetch(i / 4 + kEarly);
        sums[strip][i] += products[i] * (i % 2 ? scales[i / 4].y : scales[i / 4].x);
      }
    }
  }

  const SharedMemory<Format>& memory_;
  int team_;
  bool stands_in_;
  Pipe weights_;
  Pipe tokens_;
};

}  // namespace moe::cuda::hopper
