// The FFN on mma.sync and cp.async, for any GPU from sm_80 on: a launch for each product, and a
// block for each panel of each row tile.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/ffn/epilogue.cuh"
#include "cuda/ffn/kernels.cuh"
#include "cuda/ffn/mma_sync.cuh"
#include "cuda/ffn/token_gather.cuh"

namespace moe::cuda::portable {

// Three stages of this fit the 99 KiB that the smallest of these GPUs give a block.
inline constexpr int kTileRows = 96;
inline constexpr int kStages = 3;

template <class Format>
struct Stage {
  alignas(kSwizzleBytes) char strips[kStrips][Format::kStripBytes];
  char tokens[kTileRows * kSwizzleBytes];
  char scales[kStrips][kScaleBytes];
};

// sums += a block of a panel times the first `rows` in a stage of tokens.
template <class T>
__device__ __forceinline__ void multiply_rows(const Fragments (&weights)[kStrips],
                                              const char* tokens, int rows, Sums<kTileRows>& sums) {
#pragma unroll
  for (int group = 0; group < kTileRows / kRowStep; ++group) {
    if (group > 0 && group * kRowStep >= rows) break;
    uint32_t pairs[kMmaSteps / 2][4];
#pragma unroll
    for (int i = 0; i < kMmaSteps / 2; ++i) {
      load_matrices(
          tokens + swizzled(group * kRowStep + lane_index() % 8, 4 * i + lane_index() / 8),
          pairs[i]);
    }
#pragma unroll
    for (int i = 0; i < kMmaSteps * kStrips; ++i) {
      const int step = i / kStrips, strip = i % kStrips;
      mma<T>(sums[strip] + 4 * group, weights[strip][step], pairs[step / 2] + step % 2 * 2);
    }
  }
}

template <class T, class Output>
__device__ __forceinline__ void store(Output, const Product& product, const RowTile& tile,
                                      int panel, const Sums<kTileRows>& sums) {
  const Rows& output = product.output;
  const int columns = product.output_columns();
#pragma unroll
  for (int group = 0; group < kTileRows / kRowStep; ++group) {
    if (group * kRowStep >= tile.rows) break;
    const int row = group * kRowStep + lane_index() / 4;
    T* to = static_cast<T*>(output.data) + (tile.first_row + row) * output.pitch;
#pragma unroll
    for (int i = 0; i < 2 * Output::kBoxes; ++i) {
      const int box = i / 2, piece = i % 2;
      uint32_t pair;
      cute::SM75_U32x1_MOVM_T::copy(Output::template piece<T>(sums, box, group, piece), pair);
      const int column = Output::box_column(panel, box) +
                         Output::vector_of(piece) * kHalvesPerVector + lane_index() % 4 * 2;
      if (column + 1 >= columns) pair = column < columns ? pair & 0xffff : 0;
      if (row < tile.rows && column < output.pitch)
        *reinterpret_cast<uint32_t*>(to + column) = pair;
    }
  }
}

template <class Format>
__global__ void __launch_bounds__(kPanelThreads, 2)
    product_kernel(const __grid_constant__ Product product, Schedule* schedule) {
  using T = typename Format::Element;
  extern __shared__ __align__(kSwizzleBytes) char memory[];
  auto* stages = reinterpret_cast<Stage<Format>*>(memory);
  await_inputs();
  admit_next_kernel();
  const int panel = blockIdx.x % product.panels(), row_tile = blockIdx.x / product.panels();
  if (row_tile >= schedule->row_tiles) return;
  const RowTile tile = schedule->tiles()[row_tile];

  using Gather = TokenGather<kPanelThreads, kTileRows, 6>;
  __shared__ Gather::Addresses addresses;
  Gather tokens(product, tile.first_row, tile.rows, addresses);
  const auto strip_of = [&](int strip, int block) {
    return cuda::strip_of<Format>(product, tile.expert, panel, strip, block);
  };
  const auto start_copy = [&](int block) {
    if (block < product.blocks()) {
      Stage<Format>& stage = stages[block % kStages];
      tokens.copy_next<1>(stage.tokens, 0, [] {});
      for (int strip = 0; strip < kStrips; ++strip) {
        Format::template copy_strip<kPanelThreads>(stage.strips[strip], strip_of(strip, block));
        if (threadIdx.x < 8 && strip_of(strip, block).scaling == Scaling::kWeights)
          Format::copy_scales(stage.scales[strip], strip_of(strip, block), threadIdx.x);
      }
    }
    __pipeline_commit();
  };

  Sums<kTileRows> sums = {};
  for (int block = 1 - kStages; block < product.blocks(); ++block) {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();
    start_copy(block + kStages - 1);
    if (block < 0) continue;
    const Stage<Format>& stage = stages[block % kStages];
    Fragments weights[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Format::load(stage.strips[strip], stage.scales[strip], strip_of(strip, block),
                   weights[strip]);
    }
    multiply_rows<T>(weights, stage.tokens, tile.rows, sums);
  }

  scale_and_add_bias<Format, kTileRows>(product, tile.expert, panel, sums);
  with_output(product.epilogue, [&](auto output) { store<T>(output, product, tile, panel, sums); });
}

template <class Format>
int Ffn<Format>::tile_rows(Workload) {
  return kTileRows;
}

template <class Format>
void Ffn<Format>::launch(const Gpu& gpu, const FfnProblem& problem) {
  for (const Product& product : {problem.up, problem.down}) {
    const Grid grid{problem.most_row_tiles() * product.panels(), kPanelThreads,
                    kStages * sizeof(Stage<Format>)};
    gpu.launch(product_kernel<Format>, grid, product, problem.schedule);
  }
}

}  // namespace moe::cuda::portable
