// Four warps that multiply a panel of weights by a tile's tokens and store the result.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/ffn/epilogue.cuh"
#include "cuda/hopper/scheduler.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace moe::cuda::hopper {

template <class Format>
class Team {
 public:
  __device__ Team(const Parameters& parameters, const SharedMemory<Format>& memory, int index)
      : p_(parameters),
        memory_(memory),
        index_(index),
        weights_(memory.weight_pipe(index)),
        tokens_(memory.token_pipe()) {}

  __device__ __forceinline__ void run() {
    TileQueue queue(memory_.control());
    Sums<kRows> sums = {};
    while (true) {
      const Tile tile = queue.pop();
      const int panel = tile.panel_of(index_);
      // The next tile may be waiting for this very report.
      if (tile.phase != kUp || panel < 0) report_panel();
      if (tile.phase == kDone) break;
      TRACE(12 + 4 * tile.phase);

      const Product& product = p_.phases[tile.phase].product;
      const bool active = panel >= 0;
      if (active) {
        with_row_count<kRowGranule, kRows>(tile.rows, [&](auto rows) {
          multiply<Wgmma<T, rows.value>>(product, tile.expert, panel, sums);
        });
      } else {
        pass_tokens_by(product.blocks());
      }
      TRACE(13 + 4 * tile.phase);
      if (active && !(p_.flags & kNoEpilogue)) {
        scale_and_add_bias<Format, kRows>(product, tile.expert, panel, sums);
        with_output(product.epilogue, [&](auto output) { store(output, tile, panel, sums); });
      }
      TRACE(14 + 4 * tile.phase);
      if (active && tile.phase == kUp && is_leader()) unreported_row_tile_ = tile.row_tile;
    }
    if (is_leader()) cute::tma_store_wait<0>();
  }

 private:
  using T = typename Format::Element;
  static constexpr int kRows = kMostRows<Format>;
  // Each row count is a main loop of its own. Those that expand weights are long, so there are fewer.
  static constexpr int kRowGranule = kIsPlain<Format> ? kRowStep : 2 * kRowStep;
  static constexpr int kNothing = -1;

  static __device__ bool is_leader() { return threadIdx.x % kPanelThreads == 0; }
  __device__ void synchronize() const { __barrier_sync_count(1 + index_, kPanelThreads); }

  template <class Mma>
  __device__ __forceinline__ void multiply(const Product& product, int expert, int panel, Sums<kRows>& sums) {
    const int blocks = product.blocks();
    for (auto& strip : sums) Mma::pin(strip);
    int block = 0;
    // If the loop could run no times, ptxas would serialise every wgmma in it.
#pragma unroll 1
    do {
      weights_.wait_until_full();
      tokens_.wait_until_full();
      const uint64_t tokens = describe(memory_.tokens(tokens_.stage()));
      if constexpr (kIsPlain<Format>) {
        const uint64_t weights = describe(memory_.strip(index_, weights_.stage(), 0));
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kMmaSteps * kStrips; ++i) {
          const int step = i / kStrips, strip = i % kStrips;
          Mma::run(weights + (strip * kMmaSteps + step) * kWeightStep, tokens + step * kTokenStep,
                   sums[strip], block > 0 || step > 0);
        }
        cute::warpgroup_commit_batch();
        if (block > 0) report_panel();
        cute::warpgroup_wait<0>();
        tokens_.release(tokens_.stage()), weights_.release(weights_.stage());
      } else {
        // One strip is expanded while the tensor cores work on the other.
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          Fragments weights;
          Format::load(memory_.strip(index_, weights_.stage(), strip),
                       memory_.scales(index_, weights_.stage(), strip),
                       strip_of<Format>(product, expert, panel, strip, block), weights);
          cute::warpgroup_arrive();
#pragma unroll
          for (int step = 0; step < kMmaSteps; ++step) {
            Mma::run(weights[step], tokens + step * kTokenStep, sums[strip], block > 0 || step > 0);
          }
          cute::warpgroup_commit_batch();
        }
        weights_.release(weights_.stage());
        if (block > 0) report_panel();
        cute::warpgroup_wait<0>();
        tokens_.release(tokens_.stage());
      }
      weights_.advance();
      tokens_.advance();
    } while (++block < blocks);
    for (auto& strip : sums) Mma::pin(strip);
    report_panel();
  }

  __device__ void pass_tokens_by(int blocks) {
    for (int block = 0; block < blocks; ++block, tokens_.advance()) {
      tokens_.wait_until_full();
      tokens_.release(tokens_.stage());
    }
  }

  // Through shared memory, a box's height at a time: stmatrix transposes and TMA writes whole lines.
  template <class Output>
  __device__ __forceinline__ void store(Output, const Tile& tile, int panel, const Sums<kRows>& sums) {
    constexpr int kGroupsPerBox = RowMap::kBoxRows / kRowStep;
    const int lane = lane_index();
    const int offset = swizzled(lane / 16 * kRowStep + lane % 8, Output::vector_of(lane / 8 % 2));
#pragma unroll
    for (int row = 0; row < kRows; row += RowMap::kBoxRows) {
      if (row >= tile.rows) break;
      char* slot = memory_.output(index_, output_slot_);
      output_slot_ = (output_slot_ + 1) % kOutputSlots;
      uint32_t pieces[Output::kBoxes][kGroupsPerBox * 2];
#pragma unroll
      for (int i = 0; i < Output::kBoxes * kGroupsPerBox * 2; ++i) {
        const int box = i / (kGroupsPerBox * 2), at = i % (kGroupsPerBox * 2), group = row / kRowStep + at / 2;
        pieces[box][at] = group < kRows / kRowStep ? Output::template piece<T>(sums, box, group, at % 2) : 0;
      }
      if (is_leader()) cute::tma_store_wait<kOutputSlots - 1>();
      synchronize();
#pragma unroll
      for (int i = 0; i < Output::kBoxes * kGroupsPerBox / 2; ++i) {
        const int box = i / (kGroupsPerBox / 2), pair = i % (kGroupsPerBox / 2);
        const uint32_t* four = pieces[box] + 4 * pair;
        char* to = slot + box * RowMap::kBoxBytes + pair * 2 * kRowStep * kSwizzleBytes + offset;
        cute::SM90_U16x8_STSM_T::copy(four[0], four[1], four[2], four[3], *reinterpret_cast<cute::uint128_t*>(to));
      }
      ptx::fence_proxy_async(ptx::space_shared);
      synchronize();
      if (is_leader() && !(p_.flags & kNoStore)) {
#pragma unroll
        for (int box = 0; box < Output::kBoxes; ++box) {
          const auto at = RowMap::box(Output::box_column(panel, box), tile.first_row + row, tile.rows - row);
          cute::SM90_TMA_STORE_3D::copy(&p_.phases[tile.phase].output.map, slot + box * RowMap::kBoxBytes,
                                        at.byte, at.overhang, at.end_row);
        }
        cute::tma_store_arrive();
      }
    }
  }

  // Tells the second product that our last panel of the first is in memory. That means waiting for
  // the stores, so it is put off until the tensor cores have the next tile to work on.
  __device__ __forceinline__ void report_panel() {
    if (unreported_row_tile_ != kNothing) {
      ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
      DeviceCounter(finished_panels(p_, unreported_row_tile_)).fetch_add(1, ::cuda::memory_order_release);
      unreported_row_tile_ = kNothing;
    }
    __syncwarp();
  }

  const Parameters& p_;
  const SharedMemory<Format>& memory_;
  int index_;
  Pipe weights_;
  Pipe tokens_;
  int output_slot_ = 0;
  int unreported_row_tile_ = kNothing;  // only the leader has one
};

}  // namespace moe::cuda::hopper
