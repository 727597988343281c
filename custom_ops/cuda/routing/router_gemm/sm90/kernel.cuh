// The router's GEMM for a long batch on Hopper: 16-bit tokens, and rows that are aligned vectors.
#pragma once

#include "cuda/routing/router_gemm/problem.cuh"

namespace moe::cuda::sm90 {

// On a multiprocessor. One cuts its weights into terms while the other has the tensor cores.
inline constexpr int kRouterBlocks = 2;
inline constexpr int kSmallRouterTile = 64, kLargeRouterTile = 128;  // in tokens

void launch_router(const Gpu& gpu, const router::Problem& problem, DType dtype, int tile_tokens);

}  // namespace moe::cuda::sm90
