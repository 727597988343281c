// The sort, with each expert padded to whole blocks.
#include "cuda/sort.cuh"

namespace moe::cuda {
namespace {

struct AlignSink {
  AlignTask task;

  __device__ int padded(int count) const {
    return round_up(unsigned(count), unsigned(task.block_size));
  }

  __device__ void place(int slot, int expert, int row) const {
    if (expert >= 0) task.sorted_slots[row] = slot;
  }

  __device__ void finish(const ExpertRows& rows) const {
    const int thread = blockIdx.x * kSortThreads + threadIdx.x, threads = gridDim.x * kSortThreads;
    const int unused_slot = int(task.choices.slots());
    const auto fill = [](int32_t* array, int64_t begin, int64_t end, int step, int value) {
      for (int64_t i = begin; i < end; i += step) array[i] = value;
    };
    for (int expert = thread / kWarp; expert < task.choices.local_experts;
         expert += threads / kWarp) {
      const int first = rows.first[expert], count = rows.count[expert], end = first + padded(count);
      fill(task.sorted_slots + first + count, lane_index(), end - first - count, kWarp, unused_slot);
      fill(task.block_experts + first / task.block_size, lane_index(),
           (end - first) / task.block_size, kWarp, expert);
    }
    fill(task.sorted_slots, int64_t{rows.total} + thread, task.capacity, threads, unused_slot);
    fill(task.block_experts, int64_t{rows.total / task.block_size} + thread,
         ceil_div(unsigned(task.capacity), unsigned(task.block_size)), threads, -1);
    if (thread == 0) *task.padded_total = rows.total;
  }
};

}  // namespace

void run(const AlignTask& task, Workspace& workspace, Queue queue) {
  sort_by_expert(Gpu(queue), workspace, task.choices, AlignSink{task});
}

}  // namespace moe::cuda
