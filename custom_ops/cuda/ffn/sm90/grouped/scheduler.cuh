// Hands out tiles by ticket: all of the first GEMMs, then all of the second.
//
// A tile waits only for tiles with earlier tickets, and those are held by blocks that are running.
// So the kernel ends however few of its blocks the GPU has room for.
#pragma once

#include <cuda/atomic>

#include "cuda/ffn/sm90/grouped/layout.cuh"

namespace moe::cuda::sm90::grouped {

// One thread's end of the queue through which the scheduling warp tells the others what is next.
class TileQueue {
 public:
  static constexpr int kReaders = kThreads - kWarp;

  __device__ explicit TileQueue(Control& control) : control_(control) {}

  __device__ Tile pop() {
    const Pipeline place = next_place();
    place.wait_until_full();
    const Tile tile = control_.tiles[place.stage()];
    place.mark_empty();
    __syncwarp();
    return tile;
  }

  __device__ void push(const Tile& tile) {
    const Pipeline place = next_place();
    place.wait_until_empty();
    if (lane_index() == 0) {
      control_.tiles[place.stage()] = tile;
      place.mark_full();
    }
  }

 private:
  // A count takes one register, and a Pipeline two.
  __device__ Pipeline next_place() { return {control_.queue, kQueuedTiles, count_++}; }

  Control& control_;
  unsigned count_ = 0;
};

// Its warp has no registers to spare, so most of its state is in shared memory. With FP8 tokens,
// both consumers take half the rows of a panel that has no neighbour.
template <bool kSplitsLonePanels>
class Scheduler {
 public:
  __device__ Scheduler(const Parameters& parameters, Control& control, bool active)
      : p_(parameters), control_(control), active_(active) {
    if (!active) return;
    draw_ticket();
    if (lane_index() == 0) control.routed_tiles = p_.schedule->routed_tiles;
    __syncwarp();
    TilePlace place = {};
    assign_panels(place, look_up_ticket(place));
  }

  // The next tile is found in steps, over the last stages of this one, so that none waits for
  // memory. Starting any earlier than that would unbalance the blocks.
  __device__ __forceinline__ void before_stage(int stages_left, int stages) {
    if (stages_left > 2 || !active_) return;
    if (stages_left == min(2, stages) && ends_ticket(control_.scheduled)) draw_ticket();
    if (stages_left > 1) return;
    TilePlace place = control_.scheduled;
    const int first = ends_ticket(place) ? look_up_ticket(place) : place.next_panel();
    assign_panels(place, first);
  }

  __device__ Tile next() const {
    return {control_.scheduled, rows_.expert, rows_.first_row, rows_.rows};
  }

 private:
  __device__ bool ends_ticket(const TilePlace& place) const {
    const PhaseParameters& phase = p_.phases[place.phase];
    return phase.starts_ticket(place.next_panel()) || place.next_panel() == phase.panels;
  }

  __device__ void draw_ticket() {
    // Behind any other test, ptxas would merge the lanes' atomics, and wait for the result at once.
    if (cute::elect_one_sync()) ticket_ = atomicAdd(&p_.schedule->next_ticket, 1);
  }

  // Sets the phase and the row tile, and returns the ticket's first panel.
  __device__ int look_up_ticket(TilePlace& place) {
    unsigned ticket = __reduce_max_sync(kAllLanes, ticket_), row_tiles;
#pragma unroll
    for (place.phase = 0; place.phase < kDone; ++place.phase) {
      row_tiles = is_routed(place.phase) ? control_.routed_tiles : p_.shared_tiles;
      const unsigned tickets = row_tiles * p_.phases[place.phase].tickets_across;
      if (ticket < tickets) break;
      ticket -= tickets;
    }
    if (place.phase == kDone) return 0;

    const PhaseParameters& phase = p_.phases[place.phase];
    const unsigned across = phase.tickets_across, group = phase.raster_group;
    const unsigned first = ticket / (group * across) * group, inside = ticket - first * across;
    const unsigned height = min(group, row_tiles - first);
    place.row_tile = (is_routed(place.phase) ? p_.shared_tiles : 0) + first + inside % height;
    rows_ = p_.schedule->tiles()[place.row_tile];
    return inside / height * phase.panels_per_ticket;
  }

  __device__ void assign_panels(TilePlace& place, int first) {
    const bool is_lone = place.phase == kDone || p_.panels_per_tile == 1 ||
                         first + 1 == p_.phases[place.phase].panels;
    const int other = !is_lone ? first + 1 : kSplitsLonePanels ? first : -1;
    // Consumers take lone panels in turn, so that one stores while the other multiplies.
    const bool swapped = other < 0 && place.panels[0] >= 0;
    place.panels[0] = swapped ? other : first;
    place.panels[1] = swapped ? first : other;
    __syncwarp();
    if (lane_index() == 0) control_.scheduled = place;
    __syncwarp();
  }

  const Parameters& p_;
  Control& control_;
  bool active_;
  unsigned ticket_ = 0;  // in the lane that drew it
  RowTile rows_ = {};
};

// Where a row tile's finished panels are counted. If the second GEMM overwrites the input of the
// first, it must wait for all of that, so they all have the same counter.
__device__ __forceinline__ auto finished_panels(const Parameters& p, int row_tile) {
  return ::cuda::atomic_ref<int, ::cuda::thread_scope_device>(
      p.output_overwrites_input ? p.schedule->finished_panels
                                : p.schedule->tiles()[row_tile].finished_panels);
}

__device__ __forceinline__ void wait_for_activations(const Parameters& p, const Tile& tile) {
  const int shared = p.phases[kSharedUp].reports, routed = p.phases[kRoutedUp].reports;
  const int needed = p.output_overwrites_input
                         ? shared * p.shared_tiles + routed * p.schedule->routed_tiles
                     : is_routed(tile.phase) ? routed
                                             : shared;
  while (finished_panels(p, tile.row_tile).load(::cuda::memory_order_acquire) < needed) continue;
}

// Tells the second GEMM that a panel of the first is in memory. That means waiting for the stores,
// so it is put off until the tensor cores have the next tile to work on.
class PendingReport {
 public:
  __device__ explicit PendingReport(const Parameters& parameters) : p_(parameters) {}

  __device__ void hold(int row_tile) { row_tile_ = row_tile; }

  __device__ __forceinline__ void send() {
    if (row_tile_ < 0) return;
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
    if (cute::elect_one_sync())
      finished_panels(p_, row_tile_).fetch_add(1, ::cuda::memory_order_release);
    __syncwarp();
    row_tile_ = -1;
  }

 private:
  const Parameters& p_;
  int row_tile_ = -1;
};

}  // namespace moe::cuda::sm90::grouped
