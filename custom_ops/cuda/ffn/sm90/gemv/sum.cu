#include "cuda/ffn/sm90/gemv/sum.cuh"

namespace moe::cuda::sm90::gemv {
namespace {

constexpr int kThreads = 256, kMostGroups = 16;
constexpr int kPerThread = Vector<float>::kSize;

struct Sum {
  const float* partial_sums;
  int parts, hidden;
  const void* addend;
  const float* addend_weights;
  void* output;
};

// Each group of threads, a row of the block, adds every blockDim.y-th part of some columns. Then a
// thread for each column adds up the groups, in order.
template <class T>
__global__ void __launch_bounds__(kThreads, 5) gemv_sum_kernel(const __grid_constant__ Sum p) {
  constexpr int kLoadsInFlight = 6;
  __shared__ Vector<float> sums[kThreads];
  const int groups = blockDim.y, width = blockDim.x * kPerThread,
            thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int blocks_per_token = ceil_div(p.hidden, width), token = blockIdx.x / blocks_per_token;
  const int first_column = blockIdx.x % blocks_per_token * width,
            column = first_column + threadIdx.x * kPerThread;
  const float* from = p.partial_sums + token * p.parts * p.hidden + column;
  const int parts = column < p.hidden ? p.parts : 0;
  admit_next_kernel();
  await_inputs();

  Vector<float> sum = {};
#pragma unroll 1
  for (int first = threadIdx.y; first < parts; first += kLoadsInFlight * groups) {
    Vector<float> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int part = first + i * groups;
      loaded[i] = load_values<float, kPerThread, true>(from + part * p.hidden, parts - part);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kPerThread; ++i)
      sum.at[i % kPerThread] += loaded[i / kPerThread].at[i % kPerThread];
  }
  sums[thread] = sum;
  __syncthreads();

#pragma unroll 1
  for (int i = thread; i < min(width, p.hidden - first_column); i += kThreads) {
    const int at = token * p.hidden + first_column + i;
    float total = !p.addend ? 0.0f
                            : float(static_cast<const T*>(p.addend)[at]) *
                                  (p.addend_weights ? p.addend_weights[token] : 1.0f);
#pragma unroll
    for (int group = 0; group < kMostGroups; ++group)
      total += group < groups ? reinterpret_cast<const float*>(sums)[group * width + i] : 0.0f;
    static_cast<T*>(p.output)[at] = T(total);
  }
}

}  // namespace

void enqueue_sum(const Gpu& gpu, const RoutedTokens& task, const float* partial_sums, int parts) {
  // One block to a multiprocessor can wait beside the GEMVs' own.
  const int hidden = task.weights.hidden();
  const auto blocks_for = [&](int groups) {
    return task.choices.tokens * ceil_div(hidden, kThreads / groups * kPerThread);
  };
  int groups = kMostGroups;
  while (groups > 1 && blocks_for(groups) > gpu.multiprocessors()) groups /= 2;
  const auto kernel = with_half_type(
      task.weights.dtype, [](auto element) { return gemv_sum_kernel<decltype(element)>; });
  gpu.launch(kernel, {blocks_for(groups), dim3(kThreads / groups, groups)},
             {partial_sums, parts, hidden, task.addend, task.shared_gates, task.output});
}

}  // namespace moe::cuda::sm90::gemv
