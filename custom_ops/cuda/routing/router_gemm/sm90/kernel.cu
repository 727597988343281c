// TMA fills a ring of stages. The weights go on to registers, and wgmma reads the tokens in place.
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/ffn/sm90/pipeline.cuh"
#include "cuda/ffn/sm90/tensor_maps.cuh"
#include "cuda/ffn/sm90/wgmma.cuh"
#include "cuda/routing/router_gemm/long_tile.cuh"
#include "cuda/routing/router_gemm/sm90/kernel.cuh"

namespace moe::cuda::sm90 {
namespace {

using namespace router;

constexpr int kProducerRegisters = 40, kConsumerRegisters = 216;

struct TensorMaps {
  CUtensorMap tokens, gates[2];
};

template <int kTokens>
struct Stage {
  char tokens[kTokens * kBoxRowBytes];
  WeightBoxes weights;
};

template <int kTokens>
struct Ring {
  static constexpr int kStages = (96 << 10) / sizeof(Stage<kTokens>);
  Stage<kTokens> stages[kStages];
  StageBarriers barriers[kStages];

  __device__ Pipeline pipeline() { return {barriers, kStages}; }
};

// The work of one thread.
template <int kTokens>
__device__ __forceinline__ void produce(const Problem& p, const TensorMaps& maps,
                                        const Tile<kLongExperts, kTokens>& tile,
                                        Ring<kTokens>& ring) {
  Pipeline pipeline = ring.pipeline();
  const Gate gate = p.gates[tile.gate];
  const int boxes = gate.is_float32 ? 2 : 1;
  const auto copy = [&](char* to, const CUtensorMap& map, int row, int byte) {
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    cute::SM90_TMA_LOAD_3D::copy(&map, pipeline.full(), kHint, to, byte, row, 0);
  };
  cute::prefetch_tma_descriptor(&maps.tokens);
  cute::prefetch_tma_descriptor(&maps.gates[tile.gate]);
  await_inputs();
  admit_next_kernel();
#pragma unroll 1
  for (int piece = 0; piece < tile.pieces; ++piece, pipeline.advance()) {
    Stage<kTokens>& stage = ring.stages[pipeline.stage()];
    const int input = tile.first_input + piece * kPieceInputs;
    const int row = gate.is_k_major ? tile.first_expert : input;
    const int byte = (gate.is_k_major ? input : tile.first_expert) * gate.element_bytes();
    pipeline.wait_until_empty();
    pipeline.mark_full_after_bytes(sizeof(stage.tokens) + boxes * kBoxBytes);
    copy(stage.tokens, maps.tokens, tile.first_token, input * sizeof(uint16_t));
    copy(stage.weights, maps.gates[tile.gate], row, byte);
    if (boxes == 2)
      copy(stage.weights + kBoxBytes, maps.gates[tile.gate], row, byte + kBoxRowBytes);
  }
  p.next.fetch(blockIdx.x, gridDim.x);
}

// All four warps must issue the same wgmmas.
__device__ __forceinline__ bool any_of_consumers(bool value) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(int{value}), "n"(kLongThreads));
  return any;
}

template <class T, int kTerms, int kTokens>
__device__ __forceinline__ void add_product(WeightTerms<T, kTerms> weights, Descriptor tokens,
                                            Accumulators<kTokens>& sums) {
  // The terms must be complete before the first wgmma.
  for_each_product<T, kTerms>([&](int step, int term, int) {
    for (uint32_t& pair : weights.at[term][step]) cute::warpgroup_fence_operand(pair);
  });
  Accumulators<kTokens> products;
  bool has_begun = false;
  cute::warpgroup_arrive();
  for_each_product<T, kTerms>([&](int step, int term, int) {
    Wgmma<T, kTokens>::run(weights.at[term][step], tokens + step * kStepAlongRows, products.at,
                           has_begun);
    has_begun = true;
  });
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  Wgmma<T, kTokens>::pin(products.at);
  weights.add(products, sums.at);
}

template <class T, int kTokens>
__device__ __forceinline__ void consume(const Problem& p, const Tile<kLongExperts, kTokens>& tile,
                                        Ring<kTokens>& ring) {
  Pipeline pipeline = ring.pipeline();
  await_inputs();
  admit_next_kernel();
  Accumulators<kTokens> sums = {};
  with_format<T>(p.gates[tile.gate], [&](auto format) {
    using Format = decltype(format);
#pragma unroll 1
    for (int piece = 0; piece < tile.pieces; ++piece, pipeline.advance()) {
      const Stage<kTokens>& stage = ring.stages[pipeline.stage()];
      pipeline.wait_until_full();
      const WeightPiece loaded = read_weights<Format, kWgmmaRun>(stage.weights);
      const bool has_lower_terms = std::is_same_v<typename Format::Weight, float> &&
                                   any_of_consumers(loaded.has_lower_terms<T>());
      with_terms<T>(loaded, has_lower_terms, [&](const auto& weights) {
        add_product(weights, describe(stage.tokens), sums);
      });
      if (lane_index() == 0) pipeline.mark_empty();
    }
  });
  store_logits(p, tile, sums);
}

// A warpgroup of consumers, and one that gives them its registers and has the producer.
template <class T, int kTokens>
__global__ void __launch_bounds__(2 * kLongThreads, kRouterBlocks)
    hopper_router_kernel(const __grid_constant__ Problem p,
                         const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char aligned_for_swizzle[];
  auto& ring = *reinterpret_cast<Ring<kTokens>*>(aligned_for_swizzle);
  if (threadIdx.x < ring.kStages) ring.barriers[threadIdx.x].initialize(1, kLongWarps);
  ptx::fence_proxy_async(ptx::space_shared);
  __syncthreads();

  const Tile<kLongExperts, kTokens> tile(p);
  if (const int warp = uniform(threadIdx.x / kWarp); warp < kLongWarps) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    consume<T>(p, tile, ring);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == kLongWarps && cute::elect_one_sync()) produce(p, maps, tile, ring);
  }
}

CUtensorMap map_matrix(const void* data, ByteMatrix matrix, int box_rows) {
  return map_weights(data, 1, matrix, box_rows, kBoxRowBytes, false);
}

template <class T, int kTokens>
void launch(const Gpu& gpu, const Problem& p) {
  TensorMaps maps = {map_matrix(p.x, {p.logits.tokens, p.hidden * int{sizeof(T)}}, kTokens)};
  for (int i = 0; i <= p.expert_tiles - p.router_tiles; ++i) {
    const Gate& gate = p.gates[i];
    maps.gates[i] = map_matrix(
        gate.weights, {gate.is_k_major ? gate.experts : p.hidden, gate.row_bytes(p.hidden)},
        kLongExperts);
  }
  gpu.launch(hopper_router_kernel<T, kTokens>,
             {p.blocks(), 2 * kLongThreads, sizeof(Ring<kTokens>)}, p, maps);
}

}  // namespace

void launch_router(const Gpu& gpu, const Problem& problem, DType dtype, int tile_tokens) {
  with_half_type(dtype, [&](auto element) {
    using T = decltype(element);
    tile_tokens == kSmallRouterTile ? launch<T, kSmallRouterTile>(gpu, problem)
                                    : launch<T, kLargeRouterTile>(gpu, problem);
  });
}

}  // namespace moe::cuda::sm90
