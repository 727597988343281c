// The two routing kernels as a block uses them: the first leaves its split-K sums to the second.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/routing/scouts.cuh"

namespace moe::cuda {

// Logits as [splits, T, pitch] partial sums. A shared expert's gate has the last vector of a row.
struct SplitLogits {
  static constexpr int kMostSplits = 8;
  static constexpr int kPerVector = Vector<float>::kSize;

  float* data = nullptr;
  int splits = 0;
  int pitch = 0;  // a multiple of kPerVector, unless these are an op's input
  int64_t tokens = 0;

  __device__ float* row(int split, int64_t token) const {
    return data + (split * tokens + token) * pitch;
  }

  // Always in the same order, and with every load in flight at once.
  __device__ __forceinline__ Vector<float> sum(int64_t token, int column) const {
    Vector<float> parts[kMostSplits];
#pragma unroll
    for (int split = 0; split < kMostSplits; ++split)
      parts[split] =
          load_values<float, kPerVector, true>(row(split, token) + column, splits - split);
#pragma unroll
    for (int i = kPerVector; i < kMostSplits * kPerVector; ++i)
      parts[0].at[i % kPerVector] += parts[i / kPerVector].at[i % kPerVector];
    return parts[0];
  }
};

// Uses `task.logits`, if given, only for a single split. A short batch also prefetches `next`.
SplitLogits enqueue_router_gemm(const Gpu& gpu, const RouterTask& task,
                                const std::optional<RouterTask>& shared_gate, PrefetchRange next);

// Ignores `task.logits`. Writes the shared expert's weights to `shared_gates` [T], if given.
void enqueue_top_k(const Gpu& gpu, const RouteTask& task, SplitLogits logits, float* shared_gates,
                   const Scouts& scouts);

}  // namespace moe::cuda
