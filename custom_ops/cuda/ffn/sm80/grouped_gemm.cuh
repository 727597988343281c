// The grouped GEMM on mma.sync and cp.async, for any GPU from sm_80 on: a launch for each GEMM, and
// a block for each panel of each row tile. A warp has 16 columns of both strips, and all the rows.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/ffn/choice.cuh"
#include "cuda/ffn/epilogue.cuh"
#include "cuda/ffn/token_gather.cuh"
#include "cuda/mma_sync.cuh"

namespace moe::cuda::sm80 {

inline constexpr int kStages = 3;
inline constexpr int kRasterGroup = 8;  // so many row tiles read a panel at about the same time
inline constexpr int kRowGranule = 16;
template <class Decoder>
inline constexpr int kTileRows = Decoder::kIsBox ? 128 : 96;

template <class Decoder>
using Gather = TokenGather<kWarpgroupThreads, kTileRows<Decoder>, 8>;

template <class Decoder>
struct SharedMemory {
  struct Stage {
    alignas(kSwizzleBytes) char codes[kStrips][Decoder::kStripBytes];
    char tokens[kTileRows<Decoder> * kSwizzleBytes];
    char scales[kStrips][std::max(Decoder::kScaleBytes, kVectorBytes)];
  };

  union {
    Stage stages[kStages];
    float results[kTileRows<Decoder>][kPanelColumns + 4];  // padded against bank conflicts
  };
  typename Gather<Decoder>::Addresses token_addresses;
};

// Adds a k-block of a panel times kRows tokens. Nothing in it branches, so its loads run ahead.
template <class T, int kRows, int kCapacity>
__device__ __forceinline__ void multiply(const Fragments (&weights)[kStrips], const char* tokens,
                                         float (&accumulators)[kStrips][kCapacity]) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < kMmaSteps; ++step) {
#pragma unroll
    for (int row = 0; row < kRows; row += 2 * kRowStep) {
      uint32_t pairs[4];
      load_matrices(tokens + swizzled(lane / 16 * kRowStep + lane % 8, 2 * step + lane / 8 % 2) +
                        row * kSwizzleBytes,
                    pairs);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i)
        mma<T>(accumulators[i % 2] + row / 2 + i / 2 * 4, weights[i % 2][step], pairs + i / 2 * 2);
    }
  }
}

// From the panel's float32 results in shared memory. A thread takes two outputs at a time.
template <class T, class Results>
__device__ __forceinline__ void activate_and_store(const Gemm& gemm, const RowTile& tile, int panel,
                                                   const Results& results) {
  const int threads_per_row = gemm.outputs_per_panel() / 2;
  const int inside = threadIdx.x % threads_per_row * 2;
  const int column = panel * gemm.outputs_per_panel() + inside;
  const OperandColumns operands[] = {{gemm, inside}, {gemm, inside + 1}};
  if (2 * column >= gemm.output.pitch) return;
  const auto store = [&](auto finish) {
#pragma unroll 4
    for (int row = threadIdx.x / threads_per_row; row < tile.rows;
         row += kWarpgroupThreads / threads_per_row) {
      float values[2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        values[i] = column + i < gemm.output_columns() ? finish(row, operands[i]) : 0.0f;
      gemm.output.row<uint32_t>(tile.first_row + row)[column / 2] = pack<T>(values[0], values[1]);
    }
  };
  if (!gemm.activates) {
    return store([&](int row, OperandColumns at) {
      return results[row][at.gate] *
             (gemm.row_scales ? __ldg(gemm.row_scales + tile.first_row + row) : 1.0f);
    });
  }
  with_formula(gemm.activation, [&](auto formula) {
    store([&](int row, OperandColumns at) {
      return activate(formula, gemm.activation, results[row][at.gate], results[row][at.up]);
    });
  });
}

template <class Decoder>
__global__ void __launch_bounds__(kWarpgroupThreads, 2)
    grouped_gemm_kernel(const __grid_constant__ Gemm gemm, Schedule* schedule) {
  using T = typename Decoder::Element;
  constexpr int kRows = kTileRows<Decoder>;
  static_assert(sizeof(SharedMemory<Decoder>) <= 99 << 10, "what the smallest GPUs give a block");
  extern __shared__ __align__(kSwizzleBytes) char shared[];
  auto& memory = *reinterpret_cast<SharedMemory<Decoder>*>(shared);
  await_inputs();
  admit_next_kernel();
  const unsigned across = blockIdx.x / kRasterGroup;
  const int panel = across % gemm.panels(),
            row_tile = across / gemm.panels() * kRasterGroup + blockIdx.x % kRasterGroup;
  if (row_tile >= schedule->routed_tiles) return;
  const RowTile tile = schedule->tiles()[row_tile];

  // The copies run two stages ahead.
  Gather<Decoder> tokens(gemm, tile.first_row, tile.rows, memory.token_addresses);
  const bool is_scaled = Decoder::scales_weights(gemm.weights);
  const int columns[] = {gemm.strip_column(panel, 0), gemm.strip_column(panel, 1)};
  const int k_blocks = gemm.k_blocks();
  const auto start_copy = [&](int k_block, int stage_index) {
    if (k_block < k_blocks) {
      auto& stage = memory.stages[stage_index];
      tokens.template copy_next<1>(stage.tokens, 0, [] {});
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        Decoder::template copy_strip<kWarpgroupThreads>(
            stage.codes[i], {gemm.weights, tile.expert, columns[i], k_block});
      if (const int i = threadIdx.x / kScaleCopiers; is_scaled && i < kStrips) {
        Decoder::copy_scales(stage.scales[i],
                             {gemm.weights, tile.expert, i ? columns[1] : columns[0], k_block},
                             threadIdx.x % kScaleCopiers);
      }
    }
    __pipeline_commit();
  };
#pragma unroll 1
  for (int k_block = 0; k_block < kStages - 1; ++k_block) start_copy(k_block, k_block);

  // The main loop.
  Accumulators<kTileRows<Decoder>> accumulators = {};  // kRows here crashes CUDA 12.6
#pragma unroll 1
  for (int k_block = 0, index = 0; k_block < k_blocks;
       ++k_block, index = index + 1 == kStages ? 0 : index + 1) {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();
    const auto& stage = memory.stages[index];
    Fragments weights[kStrips];
    with_load<Decoder>(gemm.weights, [&](auto load) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        load({{gemm.weights, tile.expert, columns[i], k_block}, stage.codes[i], stage.scales[i]},
             weights[i]);
    });
    start_copy(k_block + kStages - 1, index == 0 ? kStages - 1 : index - 1);
    with_row_count<kRowGranule, kRows>(tile.rows, [&](auto rows) {
      multiply<T, rows.value>(weights, stage.tokens, accumulators);
    });
  }

  // The epilogue goes through shared memory, so that its stores are whole lines.
  scale_and_add_bias<Decoder, kRows>(gemm, tile.expert, panel, accumulators);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int strip = i % kStrips, at = i / kStrips, first_row = at / 4 * kRowStep;
    if (i % (2 * kRowGranule) == 0 && first_row >= tile.rows) break;
    memory.results[first_row + lane_index() % 4 * 2 + at % 2]
                  [strip * kStripColumns + fragment_column(at / 2 % 2)] = accumulators[strip][at];
  }
  __syncthreads();
  activate_and_store<T>(gemm, tile, panel, memory.results);
}

template <class Decoder>
void launch(const Gpu& gpu, const GroupedProblem& problem) {
  for (const Gemm& gemm : {problem.routed.up, problem.routed.down}) {
    const Grid grid{round_up(problem.most_routed_tiles(), kRasterGroup) * gemm.panels(),
                    kWarpgroupThreads, sizeof(SharedMemory<Decoder>)};
    gpu.launch(grouped_gemm_kernel<Decoder>, grid, gemm, problem.schedule);
  }
}

}  // namespace moe::cuda::sm80
