// The sort, with each expert padded to whole blocks.
#include "cuda/permute/sort.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {
namespace {

__device__ void fill(int32_t* array, int64_t begin, int64_t end, int step, int value) {
#pragma unroll 1
  for (int64_t i = begin; i < end; i += step) array[i] = value;
}

__global__ void __launch_bounds__(kSortThreads, 2) align_kernel(AlignTask task, Chunks chunks) {
  BlockSort sort(task.choices, chunks, blockIdx.x);
  admit_next_kernel();
  await_inputs();
  const unsigned block = task.block_size;
  const auto padded = [&](unsigned count) { return int(round_up(count, block)); };
  const int total = sort.count_and_scan(padded);
  sort.place([&](const BlockSort::Placed& slot) {
    if (slot.expert >= 0)
      task.sorted_slots[slot.row] = slot.token * task.choices.top_k + slot.choice;
  });

  // The whole grid shares out the padding: a warp for each expert's, and everyone for the tail.
  const int thread = blockIdx.x * kSortThreads + threadIdx.x, threads = gridDim.x * kSortThreads;
  const int unused = int(task.choices.slots());
  for (int expert = thread / kWarp; expert < task.choices.local_experts;
       expert += threads / kWarp) {
    const int first = sort.first_row(expert), count = sort.count(expert);
    fill(task.sorted_slots + first + count, lane_index(), padded(count) - count, kWarp, unused);
    fill(task.block_experts + first / block, lane_index(), padded(count) / block, kWarp, expert);
  }
  fill(task.sorted_slots + total, thread, task.capacity - total, threads, unused);
  fill(task.block_experts + total / block, thread, ceil_div(unsigned(task.capacity - total), block),
       threads, -1);
  if (thread == 0) *task.padded_total = total;
}

}  // namespace

void enqueue(const Gpu& gpu, const AlignTask& task) {
  const int experts = task.choices.local_experts;
  const Chunks chunks = Chunks::cut(gpu, task.choices);
  const int blocks = std::max(
      chunks.count, std::min(gpu.multiprocessors(), ceil_div(experts, kSortThreads / kWarp)));
  gpu.launch(align_kernel, {blocks, kSortThreads, BlockSort::shared_bytes(experts)}, task, chunks);
}

}  // namespace moe::cuda
