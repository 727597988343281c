// Hands out tiles by ticket: all of the first product, then all of the second.
//
// A tile waits only for tiles with earlier tickets, and those are held by blocks that are running.
// So the kernel ends however few of its blocks the GPU has room for.
#pragma once

#include <cuda/atomic>

#include "cuda/hopper/ffn_layout.cuh"

namespace moe::cuda::hopper {

using DeviceCounter = ::cuda::atomic_ref<int, ::cuda::thread_scope_device>;

// The reader's end of the queue through which the scheduling warp tells the others what is next.
class TileQueue {
 public:
  static constexpr int kReaders = kThreads - kWarp;

  __device__ explicit TileQueue(Control& control)
      : tiles_(control.tiles), pipe_(control.queue, kQueuedTiles) {}

  __device__ Tile pop() {
    pipe_.wait_until_full();
    const Tile tile = tiles_[pipe_.stage()];
    ptx::mbarrier_arrive(pipe_.empty());
    __syncwarp();
    pipe_.advance();
    return tile;
  }

  __device__ void push(const Tile& tile) {
    pipe_.wait_until_empty();
    if (lane_index() == 0) {
      tiles_[pipe_.stage()] = tile;
      pipe_.mark_full();
    }
    pipe_.advance();
  }

 private:
  Tile* tiles_;
  Pipe pipe_;
};

class Scheduler {
 public:
  __device__ Scheduler(const Parameters& parameters, bool active)
      : p_(parameters), active_(active) {
    if (!active) return;
    draw_ticket();
    row_tiles_ = p_.schedule->row_tiles;
    look_up_ticket();
  }

  // The next tile is found in three steps, spread over the last stages of this one, so that none
  // waits for memory. Starting any earlier than that would unbalance the blocks.
  __device__ void before_stage(int stages_left, int stages) {
    if (!active_) return;
    if (stages_left == min(2, stages)) draw_ticket();
    if (stages_left == 1) look_up_ticket();
  }

  __device__ const Tile& next() const { return next_; }

 private:
  __device__ void draw_ticket() {
    if (lane_index() == 0) ticket_ = atomicAdd(&p_.schedule->next_ticket, 1);
  }

  __device__ void look_up_ticket() {
    unsigned ticket = __shfl_sync(kAllLanes, ticket_, 0);
    int phase = kUp;
    const unsigned up_tiles = row_tiles_ * p_.phases[kUp].across;
    if (ticket >= up_tiles) ticket -= up_tiles, phase = kDown;
    const PhaseParameters& parameters = p_.phases[phase];
    const unsigned across = parameters.across, band = parameters.band;
    next_.phase = ticket < row_tiles_ * across ? phase : kDone;
    if (next_.phase == kDone) return;

    const unsigned first = ticket / (band * across) * band, place = ticket - first * across;
    const unsigned height = min(band, row_tiles_ - first);
    next_.row_tile = first + place % height;
    const int panel = place / height * p_.teams_per_tile;
    const bool is_lone = p_.teams_per_tile == 1 || panel + 1 == parameters.product.panels();
    const int other = !is_lone ? panel + 1 : p_.shares_lone_panels ? panel : -1;
    // Teams take lone panels in turn, so that one stores while the other multiplies.
    const bool swapped = other < 0 && next_.panels[0] >= 0;
    next_.panels[0] = swapped ? other : panel;
    next_.panels[1] = swapped ? panel : other;
    const RowTile rows = p_.schedule->tiles()[next_.row_tile];
    next_.expert = rows.expert, next_.first_row = rows.first_row, next_.rows = rows.rows;
  }

  const Parameters& p_;
  bool active_;
  unsigned row_tiles_ = 0;
  unsigned ticket_ = 0;
  Tile next_ = {};
};

// Where a row tile's finished panels are counted. If the second product overwrites the input of the
// first, it must wait for all of that, so they all share one counter.
__device__ __forceinline__ int& finished_panels(const Parameters& p, int row_tile) {
  return p.output_overwrites_input ? p.schedule->finished_panels
                                   : p.schedule->tiles()[row_tile].finished_panels;
}

__device__ __forceinline__ void wait_for_activations(const Parameters& p, int row_tile) {
  const int reports =
      p.shares_lone_panels ? kTeams * p.phases[kUp].across : p.phases[kUp].product.panels();
  const int needed = reports * (p.output_overwrites_input ? p.schedule->row_tiles : 1);
  const DeviceCounter finished(finished_panels(p, row_tile));
  while (finished.load(::cuda::memory_order_acquire) < needed) continue;
}

}  // namespace moe::cuda::hopper
