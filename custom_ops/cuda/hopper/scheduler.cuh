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
  static constexpr int kReaders = kThreads / kWarp - 1;

  __device__ explicit TileQueue(Control& control) : tiles_(control.tiles), pipe_(control.queue, kQueuedTiles) {}

  __device__ Tile pop() {
    pipe_.wait_until_full();
    const Tile tile = tiles_[pipe_.stage()];
    __syncwarp();
    pipe_.release(pipe_.stage());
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
 : p_(parameters), draws_(active && lane_index() == 0) {
    draw_ticket();
    row_tiles_ = p_.schedule->row_tiles;
  }

  // Does not wait for the answer. Drawing any earlier than needed would unbalance the blocks.
  __device__ void draw_ticket() {
    if (draws_) ticket_ = atomicAdd(&p_.schedule->next_ticket, 1);
  }

  __device__ Tile tile_of_ticket() const {
    unsigned ticket = __shfl_sync(kAllLanes, ticket_, 0);
    for (int phase = kUp; phase < kDone; ++phase) {
      if (p_.flags & (32 << phase)) continue;  // KNOB
      const unsigned across = ceil_div(p_.phases[phase].product.panels(), kTeams);
      if (ticket >= row_tiles_ * across) {
        ticket -= row_tiles_ * across;
        continue;
      }
      const unsigned band = p_.phases[phase].band;
      const unsigned first = ticket / (band * across) * band, place = ticket - first * across;
      const unsigned height = min(band, row_tiles_ - first);
      const int row_tile = first + place % height;
      const RowTile& rows = p_.schedule->tiles()[row_tile];
      return {phase, row_tile, int(place / height) * kTeams, rows.expert, rows.first_row, rows.rows};
    }
    return {kDone};
  }

 private:
  const Parameters& p_;
  bool draws_;
  unsigned row_tiles_;
  unsigned ticket_ = 0;
};

// Where a row tile's finished panels are counted. If the second product overwrites the input of the
// first, it must wait for all of that, so they all share one counter.
__device__ __forceinline__ int& finished_panels(const Parameters& p, int row_tile) {
  return p.output_overwrites_input ? p.schedule->finished_panels : p.schedule->tiles()[row_tile].finished_panels;
}

__device__ __forceinline__ void wait_for_activations(const Parameters& p, int row_tile) {
  if (p.flags & (32 | 8 | 16)) return;  // KNOB
  if (lane_index() == 0) {
    const int needed = p.phases[kUp].product.panels() * (p.output_overwrites_input ? p.schedule->row_tiles : 1);
    const DeviceCounter finished(finished_panels(p, row_tile));
    while (finished.load(::cuda::memory_order_acquire) < needed) continue;
  }
  __syncwarp();
}

}  // namespace moe::cuda::hopper
