#include "cuda/permute/sort.cuh"

namespace moe::cuda {
namespace {

// Up to here, counting everything in each block is quicker than another launch.
constexpr int kMostSlotsToRecount = 16 * kSortThreads;

__global__ void __launch_bounds__(kSortThreads) histogram_kernel(Choices choices, Chunks chunks) {
  extern __shared__ int counters[];
  const int experts = choices.local_experts;
  clear_counters(counters, experts);
  await_inputs();
  admit_next_kernel();
  const int64_t slots_each = int64_t{chunks.tokens_each} * choices.top_k,
                begin = blockIdx.x * slots_each;
  for_each_slot(choices, begin, min(begin + slots_each, choices.slots()),
                [&](unsigned, int expert) { atomicAdd(counters + expert, 1); });
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += kSortThreads) {
    chunks.histograms[blockIdx.x * experts + expert] = counters[expert];
  }
}

}  // namespace

Chunks Chunks::cut(const Gpu& gpu, const Choices& choices) {
  // Every block reads every histogram, so more experts call for fewer chunks.
  const bool recounts = choices.slots() <= kMostSlotsToRecount;
  const int least_slots = std::max(4 * kWarp, recounts ? 0 : 2 * choices.local_experts);
  const int tokens_each =
      std::max<int>(least_slots / choices.top_k, ceil_div(choices.tokens, gpu.multiprocessors()));
  Chunks chunks{int(ceil_div(choices.tokens, tokens_each)), tokens_each, nullptr};
  if (!recounts) {
    chunks.histograms = gpu.allocate<int>(chunks.count * choices.local_experts);
    gpu.launch(histogram_kernel, {chunks.count, kSortThreads, choices.local_experts * sizeof(int)},
               choices, chunks);
  }
  return chunks;
}

}  // namespace moe::cuda
