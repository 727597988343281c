// Cuts each expert's rows into tiles.
#pragma once

#include "cuda/ffn/problem.cuh"
#include "cuda/permute/sort.cuh"

namespace moe::cuda {

struct RowRange {
  int first;
  int count;
};

// Run by one block. A routed expert's tiles are as equal as the step allows, so none is left thin.
template <class RangeOf>
__device__ void write_schedule(Schedule* schedule, int experts, RowTiling tiling,
                               RangeOf range_of) {
  const int shared_tiles = tiling.shared_tiles();
#pragma unroll 1
  for (int i = threadIdx.x; i < shared_tiles; i += kSortThreads)
    schedule->tiles()[i] = {0, i * tiling.most,
                            min(tiling.most, tiling.shared_rows - i * tiling.most), 0};

  const auto tiles_of = [&](int expert) {
    return int(ceil_div(unsigned(range_of(expert).count), unsigned(tiling.most)));
  };
  const int total = scan_experts(experts, tiles_of, [&](int expert, int first_tile) {
    auto [first, count] = range_of(expert);
    RowTile* tile = schedule->tiles() + shared_tiles + first_tile;
    for (unsigned left = tiles_of(expert); left > 0; --left) {
      const int rows = min(count, round_up(int(ceil_div(unsigned(count), left)), tiling.step));
      *tile++ = {expert, first, rows, 0};
      first += rows;
      count -= rows;
    }
  });
  if (threadIdx.x == 0) *schedule = {total, 0, 0};
}

}  // namespace moe::cuda
