// How a GEMM is cut into tiles, a warp's part of a tile, and how blocks come by theirs.
//
// Here tokens are the tensor cores' M operand and weights their N operand, so that a thread's
// accumulators are neighbours in a row of the output. The bits are the same either way.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda::sm80 {

inline constexpr int kMmaRows = 16;  // a group of rows
inline constexpr int kMmaColumns = 8;

// A warpgroup multiplies one panel by all the rows. Its four warps split each strip among them, or
// stand two deep and take turns at the groups of rows.
template <int kPanelCount, int kRowCount, int kBlockCount, int kWarpsDownCount = 1>
struct TileShape {
  static constexpr int kPanels = kPanelCount;
  static constexpr int kRows = kRowCount;
  static constexpr int kWarpsDown = kWarpsDownCount;
  static constexpr int kThreads = kPanels * kWarpgroupThreads;
  static constexpr int kBlocksPerMultiprocessor = kBlockCount;  // if shared memory allows

  // Of one warp.
  static constexpr int kGroupPitch = kWarpsDown * kMmaRows;
  static constexpr int kGroups = kRows / kGroupPitch;
  static constexpr int kColumns = kStripColumns * kWarpsDown / kWarpgroupWarps;  // of each strip
  static constexpr int kMmasAcross = kColumns / kMmaColumns;

  // [strip][n].at[2*half + i] is for row 8*half + lane/4 and column 8*n + 2*(lane%4) + i.
  using GroupAccumulators = Vector<float>[kStrips][kMmasAcross];
  using Accumulators = GroupAccumulators[kGroups];

  static MOE_INLINE unsigned tiles_across(const Gemm& gemm) {
    return ceil_div(unsigned(gemm.panels()), kPanels);
  }
};

// Left to itself, the compiler holds what the epilogue needs in registers throughout, and works out
// what the main loop needs in every turn. These two hide where a value comes from, to reverse that.
template <class Shape>
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread < Shape::kThreads);
  return thread;
}

__device__ __forceinline__ unsigned kept_in_register(unsigned value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

// One multiply-add, where the types of a row and a pitch would make it four.
__device__ __forceinline__ uint64_t row_offset(unsigned row, unsigned pitch) {
  return uint64_t{row} * pitch;
}

template <class Shape>
struct WarpPart {
  unsigned thread = fresh_thread_index<Shape>();

  __device__ unsigned lane() const { return thread % kWarp; }
  __device__ unsigned panel() const { return thread / kWarpgroupThreads; }
  __device__ unsigned first_column() const {
    return thread / kWarp * Shape::kColumns % kStripColumns;
  }
  // Warps w and w + 4 share tensor cores. With different turns, they even out an odd group.
  __device__ unsigned first_row() const {
    const unsigned turn = thread / kWarp * Shape::kColumns / kStripColumns + panel();
    return turn % Shape::kWarpsDown * kMmaRows;
  }
  __device__ int groups_within(int rows) const {
    return ceil_div(rows - first_row(), Shape::kGroupPitch);
  }
};

struct alignas(kVectorBytes) Tile {
  int expert;
  int first_row;
  int rows;  // none after the last tile
  int first_panel;
};

// A block's n-th tile. The first few are dealt out, and the rest go by ticket: tiles differ in
// size, and blocks that drifted apart would each fetch the same weights from DRAM.
template <class Shape>
class TileQueue {
 public:
  static constexpr int kCapacity = 16;
  using Ring = Tile[kCapacity];  // in shared memory

  // It holds `length` tiles. An earlier GEMM has drawn `earlier_draws` tickets for each row tile.
  __device__ TileQueue(const Gemm& gemm, Schedule* schedule, unsigned earlier_draws, Ring& ring,
                       int length)
      : gemm_(gemm),
        schedule_(schedule),
        ring_(ring),
        length_(length),
        row_tiles_(schedule->routed_tiles),
        earlier_draws_(earlier_draws) {
    if (threadIdx.x < length) fetch(ring[threadIdx.x], threadIdx.x * gridDim.x + blockIdx.x);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
  }

  __device__ const Tile& operator[](unsigned n) const { return ring_[n % kCapacity]; }

  // The compiler would pool a warp's atomicAdd, and wait for the result at once.
  __device__ unsigned draw() const {
    return threadIdx.x == 0 ? atomicInc(&schedule_->next_ticket, UINT32_MAX) : 0;
  }

  // After tile n. Nothing waits for the new tile: it arrives with the next stage that is copied.
  __device__ void push(unsigned n, unsigned ticket) const {
    if (threadIdx.x > 0) return;
    const unsigned dealt = length_ * gridDim.x;
    fetch(ring_[(n + length_) % kCapacity], dealt + ticket - row_tiles_ * earlier_draws_);
  }

 private:
  // So many row tiles read a panel at about the same time, and share it in the L2.
  static constexpr unsigned kBand = 8;

  __device__ __forceinline__ void fetch(Tile& to, unsigned index) const {
    const unsigned across = Shape::tiles_across(gemm_);
    if (index >= row_tiles_ * across) {
      to = {};
      return;
    }
    const unsigned first = index / (kBand * across) * kBand, inside = index - first * across;
    const unsigned band = min(kBand, row_tiles_ - first);
    const RowTile& from = schedule_->tiles()[first + inside % band];
    __pipeline_memcpy_async(&to.expert, &from.expert, sizeof(int));
    __pipeline_memcpy_async(&to.first_row, &from.first_row, sizeof(int));
    __pipeline_memcpy_async(&to.rows, &from.rows, sizeof(int));
    to.first_panel = inside / band * Shape::kPanels;
  }

  const Gemm& gemm_;
  Schedule* schedule_;
  Ring& ring_;
  unsigned length_, row_tiles_, earlier_draws_;
};

}  // namespace moe::cuda::sm80
