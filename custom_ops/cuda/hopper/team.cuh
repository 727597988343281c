// Four warps that multiply a panel of weights by a tile's tokens and store the result.
#pragma once

#include "cuda/hopper/main_loop.cuh"
#include "cuda/hopper/panel_store.cuh"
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
  constexpr int kRows = kMostRows<Format>;
  TileQueue queue(memory.control());
  MainLoop<Format> main_loop(memory, member);
  PanelStore<Format> outputs(memory, member);
  PendingReport report(p);
  while (true) {
    const Tile tile = queue.pop();
    const int panel = tile.panel_of(member.team);
    // A tile of the second product may be waiting for this very report.
    if (tile.phase != kUp || panel < 0) report.send();
    if (tile.phase == kDone) break;

    const PhaseParameters& phase = p.phases[tile.phase];
    const Product& product = phase.product;
    if (panel < 0) {
      main_loop.pass_tokens_by(product);
      continue;
    }
    prefetch_scale_and_bias<Format>(product, tile.expert, panel);
    Sums<kRows> sums;
    main_loop.multiply(product, tile, panel, sums, [&] { report.send(); });
    report.send();

    scale_and_add_bias<Format, kRows>(product, tile.expert, panel, sums);
    with_output(product.epilogue, [&](auto output) {
      if constexpr (Format::kFloat8Inputs && output.kIsActivation) {
        outputs.store_float8(output, product.output, tile, panel, sums);
      } else {
        outputs.store(output, phase, tile, panel, sums);
      }
    });
    if (tile.phase == kUp && member.leads()) report.hold(tile.row_tile);
  }
  cute::tma_store_wait<0>();
}

}  // namespace moe::cuda::hopper
