// A team's outputs leave through shared memory, two boxes at a time, so that TMA writes whole
// lines.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/hopper/ffn_layout.cuh"

namespace moe::cuda::hopper {

template <class Store>
__device__ __forceinline__ void store_matrices(const uint32_t (&from)[4], char* row) {
  Store::copy(from[0], from[1], from[2], from[3], *reinterpret_cast<cute::uint128_t*>(row));
}

// Where a box goes: `row` counts from the tile's first.
struct BoxPlace {
  int column;
  int row;
};

template <class Format>
class OutputSlots {
 public:
  __device__ OutputSlots(const SharedMemory<Format>& memory, Member member)
      : memory_(memory), member_(member) {}

  // Calls fill(slot), then sends box i of the slot to place_of(i). Returns while TMA is still
  // writing: the team's first warp has the stores in its bulk groups.
  template <int kBoxes, class Fill, class PlaceOf>
  __device__ __forceinline__ void send(const PhaseParameters& phase, const Tile& tile, Fill fill,
                                       PlaceOf place_of) {
    char* slot = memory_.output(member_.team, next_);
    next_ = (next_ + 1u) % kOutputSlots;
    if (member_.leads()) cute::tma_store_wait<kOutputSlots - 1>();
    synchronize_team(member_.team);
    fill(slot);
    ptx::fence_proxy_async(ptx::space_shared);
    synchronize_team(member_.team);
    if (member_.leads() && cute::elect_one_sync()) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const auto [column, row] = place_of(box);
        if (row >= tile.rows || column >= phase.product.output.pitch) break;
        const auto at = RowMap::box(column, tile.first_row + row, tile.rows - row);
        cute::SM90_TMA_STORE_3D::copy(&phase.output.map, slot + box * RowMap::kBoxBytes, at.byte,
                                      at.overhang, at.end_row);
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

 private:
  const SharedMemory<Format>& memory_;
  Member member_;
  int next_ = 0;
};

}  // namespace moe::cuda::hopper
