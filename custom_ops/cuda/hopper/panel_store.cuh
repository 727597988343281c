// Writes a panel's outputs through shared memory, 32 rows at a time. stmatrix transposes them.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/ffn/epilogue.cuh"
#include "cuda/ffn/float8_rows.cuh"
#include "cuda/hopper/ffn_layout.cuh"

namespace moe::cuda::hopper {

template <class Format>
class PanelStore {
 public:
  static constexpr int kRows = kMostRows<Format>;

  __device__ PanelStore(const SharedMemory<Format>& memory, Member member)
      : memory_(memory), team_(member.team), leads_(member.leads()) {}

  // Returns while TMA is still writing. The team's leader has the stores in its bulk groups.
  template <class Output>
  __device__ __forceinline__ void store(Output, const PhaseParameters& phase, const Tile& tile,
                                        int panel, const Sums<kRows>& sums) {
#pragma unroll
    for (int row = 0; row < kRows; row += kBoxRows) {
      if (row >= tile.rows) break;
      char* slot = memory_.output(team_, next_slot_);
      next_slot_ = (next_slot_ + 1u) % kOutputSlots;
      stage<Output>(sums, row, slot, [&] {
        if (leads_) cute::tma_store_wait<kOutputSlots - 1>();
        synchronize_team(team_);
      });
      ptx::fence_proxy_async(ptx::space_shared);
      synchronize_team(team_);
      if (leads_ && cute::elect_one_sync()) {
#pragma unroll
        for (int box = 0; box < Output::kBoxes; ++box) {
          const auto at =
              RowMap::box(Output::box_column(panel, box), tile.first_row + row, tile.rows - row);
          cute::SM90_TMA_STORE_3D::copy(&phase.output.map, slot + box * RowMap::kBoxBytes, at.byte,
                                        at.overhang, at.end_row);
        }
        cute::tma_store_arrive();
      }
      __syncwarp();
    }
  }

  // The two teams' activations are one block of scales, so they quantise them together. These tiles
  // all come before any that TMA stores, so both slots are free.
  template <class Output>
  __device__ __forceinline__ void store_float8(Output, const Rows& to, const Tile& tile, int panel,
                                               const Sums<kRows>& sums) const {
    const bool alone = tile.panel_of(1 - team_) < 0;
    const int threads = alone ? kPanelThreads : kTeams * kPanelThreads;
    const auto synchronize = [&] { __barrier_sync_count(alone ? 1 + team_ : 1 + kTeams, threads); };
    const int part = lane_index() % kLanesPerFloat8Block, half = part / 4;
#pragma unroll
    for (int first = 0; first < kRows; first += kBoxRows) {
      if (first >= tile.rows) break;
      const int slot = first / kBoxRows % kOutputSlots;
      stage<Output>(sums, first, memory_.output(team_, slot), [] {});
      synchronize();
#pragma unroll 1
      for (int turn = 0; turn < kBoxRows * kLanesPerFloat8Block; turn += threads) {
        const int row = (turn + (threadIdx.x & (threads - 1))) / kLanesPerFloat8Block;
        uint4 vectors[2] = {};
        for (int i = 0; i < 2 && !(alone && half); ++i) {
          vectors[i] = *reinterpret_cast<const uint4*>(memory_.output(alone ? team_ : half, slot) +
                                                       swizzled(row, part % 4 * 2 + i));
        }
        store_as_float8<T, 1>(vectors, to, tile.first_row + first + row, panel / kTeams,
                              first + row < tile.rows);
      }
    }
    synchronize();
  }

 private:
  using T = typename Format::Element;
  static constexpr int kBoxRows = RowMap::kBoxRows;
  static_assert(kRows % kBoxRows == 0);

  template <class Output, class AwaitSlot>
  static __device__ __forceinline__ void stage(const Sums<kRows>& sums, int first_row, char* slot,
                                               AwaitSlot await_slot) {
    // One instruction takes two groups of rows, with two pieces each.
    constexpr int kStoresPerBox = kBoxRows / (2 * kRowStep),
                  kStores = Output::kBoxes * kStoresPerBox;
    uint32_t pieces[kStores][4];
#pragma unroll
    for (int i = 0; i < kStores * 4; ++i) {
      const int store = i / 4, group = first_row / kRowStep + store % kStoresPerBox * 2 + i / 2 % 2;
      pieces[store][i % 4] = Output::template piece<T>(sums, store / kStoresPerBox, group, i % 2);
    }
    await_slot();
    const int lane = lane_index();
    slot += swizzled(lane / 16 * kRowStep + lane % 8, Output::vector_of(lane / 8 % 2));
#pragma unroll
    for (int store = 0; store < kStores; ++store) {
      auto& to = *reinterpret_cast<cute::uint128_t*>(slot + store * 2 * kRowStep * kSwizzleBytes);
      cute::SM90_U16x8_STSM_T::copy(pieces[store][0], pieces[store][1], pieces[store][2],
                                    pieces[store][3], to);
    }
  }

  const SharedMemory<Format>& memory_;
  int team_;
  bool leads_;
  int next_slot_ = 0;
};

}  // namespace moe::cuda::hopper
