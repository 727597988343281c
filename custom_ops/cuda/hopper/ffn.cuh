// Both products of the FFN in one persistent kernel, on wgmma and TMA.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/ffn/kernels.cuh"
#include "cuda/hopper/producers.cuh"
#include "cuda/hopper/team.cuh"

namespace moe::cuda::hopper {

template <class Format>
__device__ void initialize_barriers(Control& control) {
  const int i = threadIdx.x;
  if (i < kMostStages) {
    for (auto& team : control.weights) team[i].initialize(kWeightArrivals<Format>, kTeamWarps);
    control.tokens[i].initialize(kTokenThreads, kTeams * kTeamWarps);
    if (i < kQueuedTiles) control.queue[i].initialize(1, TileQueue::kReaders);
    if (i == 0) control.turn.initialize(kTeamWarps, kTeamWarps);
    ptx::fence_proxy_async(ptx::space_shared);
  }
  __syncthreads();
}

template <class Format>
__global__ void __launch_bounds__(kThreads, 1) ffn_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const SharedMemory<Format> memory(shared, p);
  if (threadIdx.x == kWarp) {
    for (const PhaseParameters& phase : p.phases) {
      if (Format::kBoxed) cute::prefetch_tma_descriptor(&phase.weights);
      cute::prefetch_tma_descriptor(&phase.output.map);
    }
  }
  initialize_barriers<Format>(memory.control());

  // The shuffle tells the compiler that all lanes agree, so roles live in uniform registers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp < kTeams * kTeamWarps) {
    cutlass::arch::warpgroup_reg_alloc<MOST_ROWS == 208 ? 240 : 224>();
    Team<Format>(p, memory, warp / kTeamWarps).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<MOST_ROWS == 208 ? 24 : 56>();
    // The other warps touch memory only for tiles that these have handed out.
    await_inputs();
    admit_next_kernel();
    const int role = warp - kTeams * kTeamWarps;
    if (role < kTeams) {
      produce_weights(p, memory, role);
    } else {
      produce_tokens(p, memory, role == kTeams);
    }
    asm volatile("cp.async.wait_all;");
  }
}

// Small tiles leave more stages for the weights. An expert with more rows just gets more tiles.
template <class Format>
int Ffn<Format>::tile_rows(int64_t rows, int experts) {
  const int64_t expected = std::min(rows, 4 * ceil_div(rows, experts) + 16);
  return knob("ROWS", std::min<int64_t>(round_up(expected, RowMap::kBoxRows), kMostRows<Format>));
}

template <class Format>
PhaseParameters describe_phase(const FfnProblem& problem, const Product& product) {
  PhaseParameters phase{};
  phase.product = product;
  if constexpr (Format::kBoxed) {
    phase.weights = map_weights(product.weights.weight, problem.experts, Format::matrix(product.weights),
                                Format::kBoxRows, Format::kBoxBytes);
  }
  phase.input = RowMap(product.input, problem.rows, product.weights.inputs);
  phase.output = RowMap(product.output, problem.rows, product.output.pitch);
  const bool reuses_weights = problem.rows > int64_t{problem.experts} * problem.tile_rows;
  phase.band = knob("BAND", reuses_weights ? 8 : 1);
  return phase;
}

template <class Format>
void Ffn<Format>::launch(const Gpu& gpu, const FfnProblem& problem) {
  using Memory = SharedMemory<Format>;
  Parameters p{{describe_phase<Format>(problem, problem.up), describe_phase<Format>(problem, problem.down)},
               problem.schedule, problem.output_overwrites_input};
  p.token_stage_bytes = problem.tile_rows * kSwizzleBytes;
  // The tokens need the deeper ring: the scheduler rides on it, and both teams must be done with a stage.
  p.weight_stages = std::min(Memory::kBytesForStages / (Memory::kBytesPerWeightStage + p.token_stage_bytes), kMostStages);
  p.weight_stages = knob("WS", p.weight_stages);
  p.token_stages = std::min((Memory::kBytesForStages - p.weight_stages * Memory::kBytesPerWeightStage) / p.token_stage_bytes, p.weight_stages + 2);
  p.token_stages = knob("TS", std::min(p.token_stages, kMostStages));
  const bool streams = knob("EVICT", problem.rows <= int64_t{problem.experts} * problem.tile_rows * 3 / 4);
  p.weight_cache_hint = uint64_t(streams ? cute::TMA::CacheHintSm90::EVICT_FIRST : cute::TMA::CacheHintSm90::EVICT_NORMAL);
  p.flags = knob("FLAGS", 0);
  gpu.launch(ffn_kernel<Format>, {gpu.multiprocessors(), kThreads, kSharedBytes}, p);
}

}  // namespace moe::cuda::hopper
