// The grouped GEMMs of the FFN, routed and shared, in one persistent warp-specialised kernel.
//
// Each warp loops over the tiles that the scheduler hands out. This file follows the data: the
// producers of weights, the producers of tokens, the consumers, and the kernel that starts them.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/ffn/sm90/grouped/fp8_loader.cuh"
#include "cuda/ffn/sm90/grouped/fp8_panels.cuh"
#include "cuda/ffn/sm90/grouped/panel.cuh"
#include "cuda/ffn/sm90/grouped/scheduler.cuh"

namespace moe::cuda::sm90::grouped {

// 1. Weights. They depend on nothing, so they stream on while the second GEMM's tokens are awaited.

template <class Decoder>
__device__ void produce_weights(const Parameters& p, const SharedMemory<Decoder>& memory,
                                int consumer) {
  TileQueue queue(memory.control());
  Pipeline pipeline = memory.weight_pipeline(consumer), oldest = pipeline;
  int in_flight = 0;
  for (Tile tile; (tile = queue.pop()).phase != kDone;) {
    const PhaseParameters& phase = p.phases[tile.phase];
    const Gemm& gemm = phase.gemm;
    const int panel = tile.panel_of(consumer), stages = phase.stages;
    if (panel < 0) continue;
    const int column = gemm.strip_column(panel, 0), apart = gemm.strip_column(0, 1);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ++in_flight, pipeline.advance()) {
      for (; in_flight >= p.stages_in_flight; --in_flight, oldest.advance())
        oldest.wait_until_full();
      pipeline.wait_until_empty();
      Loader<Decoder>::load(phase.weights, phase.weight_cache_hint, pipeline,
                            memory.codes(consumer, pipeline.stage()),
                            memory.scales(consumer, pipeline.stage()), [&](int i) {
                              return Strip{gemm.weights, tile.expert, column + i % kStrips * apart,
                                           stage * kBlocksPerStage<Decoder> + i / kStrips};
                            });
      if constexpr (Loader<Decoder>::kUsesCpAsync) pipeline.mark_full_after_copies();
      __syncwarp();
    }
  }
}

// 2. Tokens. Scattered ones are gathered by both warps. Consecutive rows are a job for TMA.

// This warp's boxes of one stage: the two warps take them in turn.
template <class Decoder>
__device__ __forceinline__ void load_consecutive_tokens(const Parameters& p,
                                                        const SharedMemory<Decoder>& memory,
                                                        const Tile& tile, const Pipeline& pipeline,
                                                        int first_block) {
  constexpr int kRowsPerTurn = kTokenThreads / kWarp * RowMap::kBoxRows;
  const PhaseParameters& phase = p.phases[tile.phase];
  const int first_row = threadIdx.x % kTokenThreads / kWarp * RowMap::kBoxRows;
  const int boxes = ceil_div(tile.rows - first_row, kRowsPerTurn);
  if (boxes > 0 && cute::elect_one_sync()) {
    pipeline.expect_bytes(kBlocksPerStage<Decoder> * boxes * RowMap::kBoxBytes);
#pragma unroll 1
    for (int row = first_row; row < tile.rows; row += kRowsPerTurn) {
#pragma unroll
      for (int b = 0; b < kBlocksPerStage<Decoder>; ++b) {
        const int k_block = first_block + b;
        const auto at = RowMap::box(k_block * kSwizzleBytes, tile.first_row + row, tile.rows - row);
        const RowMap& from = b == 0 || k_block < phase.gemm.k_blocks() ? phase.input : p.zeros;
        cute::SM90_TMA_LOAD_3D::copy(
            &from.map, pipeline.full(), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
            memory.tokens(pipeline.stage()) + b * memory.token_block_bytes() + row * kSwizzleBytes,
            at.byte, at.overhang, at.end_row);
      }
    }
  }
  __syncwarp();
}

// The first of the two warps is also the scheduler, since it is the first to need each tile.
template <class Decoder>
__device__ void produce_tokens(const Parameters& p, const SharedMemory<Decoder>& memory,
                               bool schedules) {
  TileQueue queue(memory.control());
  Pipeline pipeline = memory.token_pipeline();
  Scheduler<Decoder::kFp8Inputs> scheduler(p, memory.control(), schedules);
  while (true) {
    const Tile tile = schedules ? scheduler.next() : queue.pop();
    if (schedules) queue.push(tile);
    if (tile.phase == kDone) return;

    const Gemm& gemm = p.phases[tile.phase].gemm;
    const int stages = p.phases[tile.phase].stages;
    const std::conditional_t<Decoder::kFp8Inputs, Fp8Loader<Decoder>, NoFp8Loader> fp8(gemm, tile);
    const auto fill_stages = [&](int first, int end, auto fill) {
#pragma unroll 1
      for (int stage = first; stage < end; ++stage, pipeline.advance()) {
        scheduler.before_stage(stages - stage, stages);
        fill(stage);
        fp8.copy_scales(memory.fp8_scales(pipeline.stage()), stage);
        pipeline.mark_full_after_copies();
      }
    };

    if (gemm.source_rows) {
      if constexpr (Decoder::kFp8Inputs) {
#pragma unroll 1
        for (int first = 0; first < stages; first += fp8.kSpan) {
          const auto addresses = fp8.addresses_from(first);
          fill_stages(first, min(first + fp8.kSpan, stages), [&](int stage) {
            pipeline.wait_until_empty();
            fp8.gather(memory.tokens(pipeline.stage()), addresses, stage);
          });
        }
      } else {
        Gather<Decoder> gather(gemm, tile.first_row, tile.rows, memory.token_addresses());
        fill_stages(0, stages, [&](int) {
          gather.template copy_next<kBlocksPerStage<Decoder>>(memory.tokens(pipeline.stage()),
                                                              memory.token_block_bytes(),
                                                              [&] { pipeline.wait_until_empty(); });
        });
      }
      continue;
    }
    if (!is_up(tile.phase) && p.phases[tile.phase].starts_ticket(tile.first_panel())) {
      if (lane_index() == 0) wait_for_activations(p, tile);
      __syncwarp();
      ptx::fence_proxy_async(ptx::space_global);
    }
    fill_stages(0, stages, [&](int stage) {
      pipeline.wait_until_empty();
      load_consecutive_tokens(p, memory, tile, pipeline, stage * kBlocksPerStage<Decoder>);
    });
  }
}

// 3. Consumers. Each multiplies a panel by the tile's tokens, and stores the result.

template <class Decoder>
__device__ __forceinline__ void prefetch_for_epilogue(const Gemm& gemm, const Tile& tile,
                                                      int panel) {
  if (Decoder::has_column_scales(gemm.weights) || gemm.weights.bias) {
    const int column = gemm.strip_column(panel, lane_index() % kStrips) + fragment_column(0);
    ColumnTerms<Decoder>::prefetch(gemm.weights, tile.expert, column);
  }
  if (Decoder::kIsFloat16 && gemm.row_scales) {
    const float* scale = gemm.row_scales + tile.first_row + min(lane_index() * 8, tile.rows - 1);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(scale));
  }
}

template <class Decoder>
__device__ __forceinline__ void consume(const Parameters& p, Consumer<Decoder> consumer) {
  TileQueue queue(consumer.memory.control());
  PendingReport report(p);
  // Cleared only because CUDA 12.6 and 12.8 serialise a wgmma whose registers were never written.
  Accumulators<kMostRows<Decoder>> accumulators = {};
  while (true) {
    const Tile tile = queue.pop();
    const int index = tile.panel_of(consumer.index);
    // A tile of the second GEMM may be waiting for this very report.
    if (!is_up(tile.phase) || index < 0) report.send();
    if (tile.phase == kDone) break;

    const PhaseParameters& phase = p.phases[tile.phase];
    if (index < 0) {
      consumer.skip_tokens(phase.stages);
      continue;
    }
    prefetch_for_epilogue<Decoder>(phase.gemm, tile, index);
    std::conditional_t<Decoder::kFp8Inputs, Fp8Panels<Decoder>, Panel<Decoder>> panel(
        consumer, phase, tile, accumulators);
    panel.multiply([&] { report.send(); });
    report.send();
    panel.store();
    if (is_up(tile.phase) && consumer.leads()) report.hold(tile.row_tile);
  }
  cute::tma_store_wait<0>();
}

// 4. The kernel.

// Barriers are set up one lane at a time, so it is warps that divide them up.
template <class Decoder>
__device__ void initialize_barriers(const Parameters& p, const SharedMemory<Decoder>& memory,
                                    int warp) {
  constexpr int kWeightArrivals = Decoder::kIsBox + Loader<Decoder>::kUsesCpAsync * kWarp;
  constexpr int kTokenArrivals = kTokenThreads + Decoder::kFp8Inputs * kConsumers * kWeightArrivals;
  auto& barriers = memory.barriers();
  if (cute::elect_one_sync()) {
#pragma unroll 1
    for (int i = warp; i < max(p.rings.weight_stages, p.rings.token_stages);
         i += kThreads / kWarp) {
      for (auto& stages : barriers.weights)
        stages[i].initialize(kWeightArrivals, kWarpgroupThreads);
      barriers.tokens[i].initialize(kTokenArrivals, kConsumers * kWarpgroupThreads);
    }
    if (warp < kQueuedTiles) memory.control().queue[warp].initialize(1, TileQueue::kReaders);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  __syncthreads();
}

// A descriptor takes a microsecond to fetch, and the consumers have nothing to do yet.
template <class Decoder>
__device__ void prefetch_descriptors(const Parameters& p, int warp) {
  const int index = warp % kDone;
  const PhaseParameters& phase = p.phases[index];
  if (warp < kDone && (is_routed(index) || p.shared_tiles) && cute::elect_one_sync()) {
    if (Decoder::kIsBox) cute::prefetch_tma_descriptor(&phase.weights);
    if (!phase.gemm.source_rows) cute::prefetch_tma_descriptor(&phase.input.map);
    cute::prefetch_tma_descriptor(&phase.output.map);
  }
  __syncwarp();
}

template <class Decoder>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const SharedMemory<Decoder> memory(shared, p);
  const int warp = uniform(threadIdx.x / kWarp), producer = warp - kConsumers * kWarpgroupWarps;
  initialize_barriers<Decoder>(p, memory, warp);

  if (producer < 0) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters<Decoder>>();
    prefetch_descriptors<Decoder>(p, warp);
    consume<Decoder>(p, {memory, warp});
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters<Decoder>>();
    // The consumers touch memory only for tiles that these warps have handed out.
    prefetch(p.schedule);
    await_inputs();
    admit_next_kernel();
    if (producer < kConsumers) {
      produce_weights(p, memory, producer);
    } else {
      produce_tokens(p, memory, producer == kConsumers);
    }
    asm volatile("cp.async.wait_all;");
  }
}

}  // namespace moe::cuda::sm90::grouped
