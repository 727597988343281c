// The grouped GEMM on mma.sync and cp.async, for any GPU from sm_80 on: a launch for each GEMM.
#pragma once

#include "cuda/ffn/choice.cuh"
#include "cuda/ffn/sm80/epilogue.cuh"
#include "cuda/ffn/sm80/main_loop.cuh"

namespace moe::cuda::sm80 {

template <class Decoder, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerMultiprocessor)
    grouped_gemm_kernel(const __grid_constant__ Gemm gemm, Schedule* schedule,
                        unsigned earlier_draws) {
  using MainLoop = sm80::MainLoop<Decoder, Shape>;
  using Epilogue = sm80::Epilogue<Decoder, Shape>;
  extern __shared__ __align__(kSwizzleBytes) char shared[];
  // Through a shuffle, or the compiler asks the hardware for this address in the main loop.
  auto& memory = *static_cast<SharedMemory<Decoder, Shape>*>(
      __cvta_shared_to_generic(uniform(shared_address(shared))));
  await_inputs();
  admit_next_kernel();

  const TileQueue<Shape> tiles(gemm, schedule, earlier_draws, memory.tiles,
                               MainLoop::tiles_in_use(gemm));
  if (!tiles[0].rows) return;
  MainLoop main_loop(gemm, tiles, memory);
  for (unsigned n = 0; tiles[n].rows; ++n) {
    Epilogue(gemm, tiles[n]).prefetch();
    const int groups = uniform(WarpPart<Shape>{}.groups_within(tiles[n].rows));
    typename Shape::Accumulators accumulators = {};
    main_loop.multiply(tiles[n], groups, accumulators);
    const unsigned ticket = tiles.draw();  // its latency hides behind the epilogue
    Epilogue(gemm, tiles[n]).store(accumulators, groups);
    tiles.push(n, ticket);
  }
}

template <class Decoder, class Shape>
void launch_gemm(const Gpu& gpu, const GroupedProblem& problem, const Gemm& gemm,
                 unsigned earlier_draws) {
  const int64_t most_tiles = problem.most_routed_tiles() * Shape::tiles_across(gemm);
  const Grid grid{
      std::min<int64_t>(most_tiles, gpu.multiprocessors() * Shape::kBlocksPerMultiprocessor),
      Shape::kThreads, sizeof(SharedMemory<Decoder, Shape>)};
  gpu.launch(grouped_gemm_kernel<Decoder, Shape>, grid, gemm, problem.schedule, earlier_draws);
}

template <class Decoder>
inline constexpr bool kIsDense = std::is_same_v<Decoder, Dense<typename Decoder::Element>>;

template <class Decoder, class Shape>
void launch(const Gpu& gpu, const GroupedProblem& problem) {
  unsigned draws = 0;  // both GEMMs use one counter, and each tile draws one ticket
  for (const Gemm& gemm : {problem.routed.up, problem.routed.down}) {
    if constexpr (kIsDense<Decoder>) {
      using T = typename Decoder::Element;
      // Of a large tile, only two whole k-blocks would fit: too few to hide the latency.
      constexpr int kInputs = kBlockK / Shape::kPanels;
      const auto in_layout = is_k_major(gemm.weights)
                                 ? launch_gemm<FixedDense<T, true, kInputs>, Shape>
                                 : launch_gemm<FixedDense<T, false, kInputs>, Shape>;
      in_layout(gpu, problem, gemm, draws);
    } else {
      launch_gemm<Decoder, Shape>(gpu, problem, gemm, draws);
    }
    draws += Shape::tiles_across(gemm);
  }
}

}  // namespace moe::cuda::sm80
