// Both products of the FFN in one persistent kernel, on wgmma and TMA.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/ffn/kernels.cuh"
#include "cuda/hopper/producers.cuh"
#include "cuda/hopper/team.cuh"
#include "cuda/hopper/tuning.cuh"

namespace moe::cuda::hopper {

// Barriers are set up one lane at a time, so it is warps that share them out.
template <class Format>
__device__ void initialize_barriers(const Parameters& p, Control& control, int warp) {
  if (cute::elect_one_sync()) {
#pragma unroll 1
    for (int i = warp; i < max(p.rings.weight_stages, p.rings.token_stages);
         i += kThreads / kWarp) {
      for (auto& team : control.weights)
        team[i].initialize(PanelLoader<Format, kWarp>::kArrivals, kPanelThreads);
      control.tokens[i].initialize(kTokenThreads, kTeams * kPanelThreads);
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
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  initialize_barriers<Format>(p, memory.control(), warp);

  if (warp < kTeams * kTeamWarps) {
    cutlass::arch::warpgroup_reg_alloc<kTeamRegisters<Format>>();
    // A descriptor takes a microsecond to fetch, and these warps have nothing to do yet.
    const PhaseParameters& phase = p.phases[warp / kTeamWarps];
    if (const int map = warp % kTeamWarps;
        map < 3 && (map > 0 || Format::kBoxed) && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&phase.weights + map);
    }
    __syncwarp();
    run_team(p, memory, {warp / kTeamWarps, warp % kTeamWarps});
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters<Format>>();
    // The other warps touch memory only for tiles that these have handed out.
    prefetch(p.schedule);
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

template <class Format>
int Ffn<Format>::tile_rows(Workload workload) {
  return Tuning<Format>::tile_rows(workload);
}

template <class Format>
void Ffn<Format>::launch(const Gpu& gpu, const FfnProblem& problem) {
  const Tuning<Format> tuning(problem);
  const auto describe_phase = [&](const Product& product) {
    const int64_t rows = problem.workload.rows;
    return PhaseParameters{PanelLoader<Format, kWarp>::map(product.weights, problem.experts),
                           RowMap(product.input, rows, product.input_columns()),
                           RowMap(product.output, rows, product.output.pitch),
                           product,
                           ceil_div(product.panels(), tuning.teams_per_tile()),
                           tuning.band(product)};
  };
  const Parameters p{{describe_phase(problem.up), describe_phase(problem.down)},
                     kBlocksPerStage<Format> > 1 ? RowMap::zeros(problem.schedule) : RowMap(),
                     problem.schedule,
                     problem.output_overwrites_input,
                     tuning.teams_per_tile(),
                     Format::kFloat8Inputs,
                     tuning.stages_in_flight(),
                     tuning.rings(),
                     tuning.weight_cache_hint()};
  gpu.launch(ffn_kernel<Format>, {gpu.multiprocessors(), kThreads, kSharedBytes}, p);
}

}  // namespace moe::cuda::hopper
