// Both products of the FFN in one persistent kernel, on wgmma and TMA.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/ffn/kernels.cuh"
#include "cuda/hopper/producers.cuh"
#include "cuda/hopper/team.cuh"

namespace moe::cuda::hopper {

// Barriers are set up one lane at a time, so it is warps that share them out.
template <class Format>
__device__ void initialize_barriers(const Parameters& p, Control& control, int warp) {
  if (cute::elect_one_sync()) {
#pragma unroll 1
    for (int i = warp; i < max(p.weight_stages, p.token_stages); i += kThreads / kWarp) {
      for (auto& team : control.weights) team[i].initialize(PanelLoader<Format, kWarp>::kArrivals, kTeamWarps);
      control.tokens[i].initialize(kTokenThreads, kTeams * kTeamWarps);
    }
    if (warp < kQueuedTiles) control.queue[warp].initialize(1, TileQueue::kReaders);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  __syncthreads();
}

template <class Format>
__global__ void __launch_bounds__(kThreads, 1) ffn_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const SharedMemory<Format> memory(shared, p);
  TRACE(9);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  initialize_barriers<Format>(p, memory.control(), warp);

  if (warp < kTeams * kTeamWarps) {
    cutlass::arch::warpgroup_reg_alloc<kHasSpareRegisters<Format> ? 224 : 232>();
    // A descriptor takes a microsecond to fetch, and these warps have nothing to do yet.
    const PhaseParameters& phase = p.phases[warp / kTeamWarps];
    if (const int map = warp % kTeamWarps; map < 3 && (map > 0 || Format::kBoxed) && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&phase.weights + map);
    }
    __syncwarp();
    TRACE(11);
    run_team(p, memory, {warp / kTeamWarps, warp % kTeamWarps});
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kHasSpareRegisters<Format> ? 56 : 40>();
    // The other warps touch memory only for tiles that these have handed out.
    prefetch(p.schedule);
    await_inputs();
    admit_next_kernel();
    TRACE(10);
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
  const int64_t expected = std::min(rows, kBlocksPerStage<Format> > 1 ? 2 * ceil_div(rows, experts) : 5 * ceil_div(rows, experts) / 2 + 16);
  return knob("ROWS", std::min<int64_t>(round_up(expected, RowMap::kBoxRows), kMostRows<Format>));
}

template <class Format>
PhaseParameters describe_phase(const FfnProblem& problem, const Product& product) {
  PhaseParameters phase{};
  phase.product = product;
  phase.weights = PanelLoader<Format, kWarp>::map(product.weights, problem.experts);
  phase.input = RowMap(product.input, problem.rows, product.input_columns());
  phase.output = RowMap(product.output, problem.rows, product.output.pitch);
  const bool streams = kIsPlain<Format> && problem.rows <= int64_t{problem.experts} * knob("SROWS", 24);
  phase.teams = knob(product.epilogue == Epilogue::kLinear ? "DTEAMS" : "UTEAMS", streams ? 1 : 2);
  phase.across = ceil_div(product.panels(), phase.teams);
  phase.stages_in_flight = phase.teams == 1 ? knob("FLY1", 3) : knob("FLY2", problem.rows <= int64_t{problem.experts} * (kIsPlain<Format> ? 160 : 64) ? (36 << 10) / PanelLoader<Format, kWarp>::kBytes : 99);
  const bool reuses_weights = problem.rows > int64_t{problem.experts} * problem.tile_rows * 3 / 4;
  phase.band = knob("BAND", reuses_weights && product.weights.inputs * product.weights.outputs > (8 << 20) ? 8 : 1);
  return phase;
}

template <class Format>
void Ffn<Format>::launch(const Gpu& gpu, const FfnProblem& problem) {
  using Memory = SharedMemory<Format>;
  Parameters p{{describe_phase<Format>(problem, problem.up), describe_phase<Format>(problem, problem.down)},
               problem.schedule, problem.output_overwrites_input};
  p.token_block_bytes = problem.tile_rows * kSwizzleBytes;
  const int token_bytes = kBlocksPerStage<Format> * p.token_block_bytes + Memory::kTokenScaleBytes;
  // The tokens need the deeper ring: the scheduler rides on it, and both teams must be done with a stage.
  p.weight_stages = std::min(Memory::kBytesForStages / (Memory::kBytesPerWeightStage + token_bytes), kMostStages);
  p.weight_stages = knob("WS", p.weight_stages);
  p.token_stages = std::min((Memory::kBytesForStages - p.weight_stages * Memory::kBytesPerWeightStage) / token_bytes, p.weight_stages + knob("TPLUS", p.phases[kUp].teams == 1 ? 0 : 2));
  p.token_stages = knob("TS", std::min(p.token_stages, kMostStages));
  const bool streams = knob("EVICT", problem.rows <= int64_t{problem.experts} * 144 && problem.rows * 2 * (problem.down.weights.inputs + problem.down.weights.outputs) <= (16 << 20));
  p.weight_cache_hint = uint64_t(streams ? cute::TMA::CacheHintSm90::EVICT_FIRST : cute::TMA::CacheHintSm90::EVICT_NORMAL);
  for (PhaseParameters& phase : p.phases) phase.stages_in_flight = std::min(phase.stages_in_flight, p.weight_stages);
  gpu.launch(ffn_kernel<Format>, {gpu.multiprocessors(), kThreads, kSharedBytes}, p);
}

}  // namespace moe::cuda::hopper
