// Four warps that multiply a panel of weights by a tile's tokens and store the result.
#pragma once

#include "cuda/hopper/float8_panel.cuh"
#include "cuda/hopper/panel.cuh"
#include "cuda/hopper/scheduler.cuh"

namespace moe::cuda::hopper {

// Tells the second product that a panel of the first is in memory. That means waiting for the
// stores, so it is put off until the tensor cores have the next tile to work on.
class PendingReport {
 public:
  __device__ explicit PendingReport(const Parameters& parameters) : p_(parameters) {}

  __device__ void hold(int row_tile) { row_tile_ = row_tile; }

  __device__ __forceinline__ void send() {
    if (row_tile_ < 0) return;
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
    if (cute::elect_one_sync())
      DeviceCounter(finished_panels(p_, row_tile_)).fetch_add(1, ::cuda::memory_order_release);
    __syncwarp();
    row_tile_ = -1;
  }

 private:
  const Parameters& p_;
  int row_tile_ = -1;
};

template <class Format>
__device__ __forceinline__ void run_team(const Parameters& p, const SharedMemory<Format>& memory,
                                         Member member) {
  TileQueue queue(memory.control());
  StageReader<Format> stages(memory, member);
  OutputSlots<Format> slots(memory, member);
  PendingReport report(p);
  while (true) {
    const Tile tile = queue.pop();
    const int index = tile.panel_of(member.team);
    // A tile of the second product may be waiting for this very report.
    if (tile.phase != kUp || index < 0) report.send();
    if (tile.phase == kDone) break;

    const PhaseParameters& phase = p.phases[tile.phase];
    if (index < 0) {
      stages.pass_tokens_by(phase.product);
      continue;
    }
    prefetch_scale_and_bias<Format>(phase.product, tile.expert, index);
    std::conditional_t<Format::kFloat8Inputs, Float8Panel<Format>, Panel<Format>> panel(
        phase, tile, member.team);
    panel.multiply(stages, [&] { report.send(); });
    report.send();
    panel.store(slots, memory);
    if (tile.phase == kUp && member.leads()) report.hold(tile.row_tile);
  }
  cute::tma_store_wait<0>();
}

}  // namespace moe::cuda::hopper
