// A team's way through the inputs of one panel, a stage at a time.
#pragma once

#include "cuda/ffn/epilogue.cuh"
#include "cuda/hopper/ffn_layout.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace moe::cuda::hopper {

template <class Format>
class MainLoop {
 public:
  static constexpr int kRows = kMostRows<Format>;

  __device__ MainLoop(const SharedMemory<Format>& memory, Member member)
      : memory_(memory),
        team_(member.team),
        stands_in_(member.warp == kTeamWarps - 1),
        weights_(memory.weight_pipe(member.team)),
        tokens_(memory.token_pipe()) {}

  // `meanwhile` is called at moments when the warp would otherwise wait for the tensor cores.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply(const Product& product, const Tile& tile, int panel,
                                           Sums<kRows>& sums, Meanwhile meanwhile) {
    with_row_count<kRowGranule, kRows>(tile.rows, [&](auto rows) {
      if constexpr (Format::kFloat8Inputs) {
        multiply_float8<rows.value>(product, sums);
      } else {
        using Mma = Wgmma<typename Format::Element, rows.value>;
        for (auto& strip : sums) Mma::pin(strip);
        for_each_stage(product, [&](int stage) {
          if constexpr (kIsPlain<Format>) {
            start_from_shared_memory<Mma>(stage, sums);
          } else {
            start_from_registers<Mma>(product, tile.expert, panel, stage, sums);
          }
          if (stage > 0) meanwhile();
          cute::warpgroup_wait<0>();
        });
        for (auto& strip : sums) Mma::pin(strip);
      }
    });
  }

  // For a tile in which the team has no panel. One warp stands in for all, and not the first,
  // which may be busy reporting.
  __device__ void pass_tokens_by(const Product& product) {
    const int stages = stages_of<Format>(product);
    for (int stage = 0; stage < stages; ++stage, tokens_.advance()) {
      if (!stands_in_) continue;
      tokens_.wait_until_full();
      tokens_.release(kTeamWarps);
    }
    synchronize_team(team_);
  }

 private:
  // Each row count is a loop of its own. Where they are long, there are fewer.
  static constexpr int kRowGranule = kIsPlain<Format> ? kRowStep : 2 * kRowStep;

  __device__ const char* strip_in_stage(int i) const {
    return memory_.strips(team_, weights_.stage()) + i * Format::kStripBytes;
  }
  __device__ const char* scales_in_stage(int i) const {
    return memory_.scales(team_, weights_.stage()) + i * kScaleBytes;
  }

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

  template <class Mma>
  __device__ __forceinline__ void start_from_shared_memory(int stage, Sums<kRows>& sums) const {
    const uint64_t weights = describe(strip_in_stage(0)),
                   tokens = describe(memory_.tokens(tokens_.stage()));
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kMmaSteps * kStrips; ++i) {
      const int step = i / kStrips, strip = i % kStrips;
      Mma::run(weights + (strip * kMmaSteps + step) * kStepAcrossRows,
               tokens + step * kStepAlongRows, sums[strip], stage > 0 || step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // Each strip is expanded while the tensor cores work on the one before.
  template <class Mma>
  __device__ __forceinline__ void start_from_registers(const Product& product, int expert,
                                                       int panel, int stage,
                                                       Sums<kRows>& sums) const {
#pragma unroll
    for (int i = 0; i < kBlocksPerStage<Format> * kStrips; ++i) {
      const int block = i / kStrips, side = i % kStrips;
      const uint64_t tokens = describe(memory_.tokens(tokens_.stage(), block));
      const Strip strip =
          strip_of<Format>(product, expert, panel, side, stage * kBlocksPerStage<Format> + block);
      Fragments weights;
      Format::load(strip_in_stage(i), scales_in_stage(i), strip, weights);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
        Mma::run(weights[step], tokens + step * kStepAlongRows, sums[side],
                 stage > 0 || block > 0 || step > 0);
      }
      cute::warpgroup_commit_batch();
    }
  }

  // A stage is one block of scales. Each strip's products are summed apart, then scaled and added
  // in float32 while the tensor cores work on the next strip, be it in the next stage.
  template <int kUsedRows>
  __device__ __forceinline__ void multiply_float8(const Product& product, Sums<kRows>& sums) {
    using Mma = Wgmma<cute::float_e4m3_t, kUsedRows>;
    float products[kStrips][kUsedRows / 2];
    for (float& product : products[1]) product = 0.0f;
#pragma unroll
    for (int i = 0; i < kStrips * kUsedRows / 2; ++i) sums[i % kStrips][i / kStrips] = 0.0f;

    const auto start = [&](int strip) {
      const uint64_t weights = describe(strip_in_stage(strip)),
                     tokens = describe(memory_.tokens(tokens_.stage()));
      Mma::pin(products[strip]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
        Mma::run(weights + step * kStepAlongRows, tokens + step * kStepAlongRows, products[strip],
                 step > 0);
      }
      cute::warpgroup_commit_batch();
    };
    // Reads of shared memory queue behind the tensor cores' own, so scales are fetched well ahead.
    float weight_scales[kStrips] = {};
    uint4 token_scales[kUsedRows / 16] = {};
    const auto fetch_scales = [&] {
      const auto* from =
          reinterpret_cast<const uint4*>(memory_.token_scales(tokens_.stage())) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < kUsedRows / 16; ++i) token_scales[i] = from[4 * i];
      for (int strip = 0; strip < kStrips; ++strip)
        weight_scales[strip] = *reinterpret_cast<const float*>(scales_in_stage(strip));
    };
    const auto add = [&](int strip) {
      Mma::pin(products[strip]);
#pragma unroll
      for (int i = 0; i < kUsedRows / 2; ++i) {
        const float token_scale =
            bit_cast<Vector<float>>(token_scales[i / 8]).at[i % 8 / 4 * 2 + i % 2];
        sums[strip][i] += products[strip][i] * (token_scale * weight_scales[strip]);
      }
      Mma::pin(sums[strip]);
    };

    for_each_stage(product, [&](int) {
      start(0);
      cute::warpgroup_wait<1>();  // returns at once, but keeps ptxas from waiting for everything
      add(1);
      fetch_scales();
      start(1);
      cute::warpgroup_wait<1>();
      add(0);
      cute::warpgroup_wait<0>();
      Mma::pin(products[1]);
    });
    add(1);
  }

  const SharedMemory<Format>& memory_;
  int team_;
  bool stands_in_;
  Pipe weights_;
  Pipe tokens_;
};

}  // namespace moe::cuda::hopper
