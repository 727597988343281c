// Where each task starts.
#pragma once

#include "cuda/gpu.cuh"

namespace moe::cuda {

void enqueue(const Gpu& gpu, const BlockTask& task);     // block.cu
void enqueue(const Gpu& gpu, const RouterTask& task);    // routing/router_gemm/launch.cu
void enqueue(const Gpu& gpu, const RouteTask& task);     // routing/top_k.cu
void enqueue(const Gpu& gpu, const DispatchTask& task);  // permute/dispatch.cu
void enqueue(const Gpu& gpu, const ReduceTask& task);    // permute/combine.cu
void enqueue(const Gpu& gpu, const AlignTask& task);     // permute/align.cu
void enqueue(const Gpu& gpu, const ExpertsTask& task);   // ffn/routed_tokens.cu
void enqueue(const Gpu& gpu, const FfnTask& task);       // ffn/sorted_rows.cu

}  // namespace moe::cuda
