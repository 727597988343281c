// The fused layer: sort the slots' indices, run the FFN on tokens gathered in place, and combine.
#include "cuda/combine.cuh"
#include "cuda/ffn/plan.cuh"
#include "cuda/ffn/schedule.cuh"
#include "cuda/hopper/gemv_plan.cuh"

namespace moe::cuda {
namespace {

struct SortedSlots {
  int* token_of_row;
  int* row_of_slot;  // [k,T], as the combine wants it
};

// Memory would idle from the routing until the first tile. Spare blocks spend that time pulling
// the weights that come first into the L2: those of the lowest experts among the first slots.
struct HeadStart {
  static constexpr int kBytes = 8 << 20;
  static constexpr int kBytesPerWarp = 16 << 10;
  static constexpr int kBytesPerBlock = kSortThreads / kWarp * kBytesPerWarp;
  static constexpr int kMostExperts = 16;

  const char* weights;
  int64_t expert_bytes;
  int blocks;

  HeadStart(const Gpu& gpu, const ExpertWeights& all)
      : weights(static_cast<const char*>(all.up_gate.weight)),
        expert_bytes(all.up_gate.inputs * all.up_gate.outputs * bits_of(all.format) / 8),
        blocks(gpu.is_hopper()
                   ? std::min<int64_t>(kBytes, kMostExperts * expert_bytes) / kBytesPerBlock
                   : 0) {}

  __device__ void fetch(const Choices& choices, int block) const {
#if __CUDA_ARCH__ >= 900
    constexpr int kSlotsPerLane = 4;
    const int offset = block * kBytesPerBlock + threadIdx.x / kWarp * kBytesPerWarp;
    const int rank = offset / expert_bytes, inside = offset - rank * expert_bytes;
    await_inputs();
    admit_next_kernel();
    unsigned sample[kSlotsPerLane], expert = UINT_MAX;
#pragma unroll
    for (int i = 0; i < kSlotsPerLane; ++i)
      sample[i] = choices.expert_of(min(int64_t{i * kWarp + lane_index()}, choices.slots() - 1));
    for (int lower = 0; lower <= rank; ++lower) {
      unsigned next = kMaxExperts;
      for (const unsigned other : sample) next = other >= expert + 1 ? min(next, other) : next;
      expert = __reduce_min_sync(kAllLanes, next);
    }
    if (expert >= choices.local_experts || inside + kBytesPerWarp > expert_bytes ||
        lane_index() != 0)
      return;
    const uintptr_t first = reinterpret_cast<uintptr_t>(weights) + expert * expert_bytes + inside;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first - first % kVectorBytes),
                 "n"(kBytesPerWarp));
#endif
  }
};

// One block more than there are chunks writes the schedule while the others place their slots.
__global__ void __launch_bounds__(kSortThreads, 2)
    sort_kernel(Choices choices, Chunks chunks, SortedSlots sorted, Schedule* schedule,
                RowTiling tiling, HeadStart head_start) {
  if (blockIdx.x > chunks.count) return head_start.fetch(choices, blockIdx.x - chunks.count - 1);
  BlockSort sort(choices, chunks, blockIdx.x);
  await_inputs();
  admit_next_kernel();
  sort.count_and_scan();
  if (blockIdx.x == chunks.count) {
    write_schedule(schedule, choices.local_experts, tiling, [&](int expert) {
      return RowRange{sort.first_row(expert), sort.count(expert)};
    });
    return;
  }
  sort.place([&](const BlockSort::Placed& slot) {
    if (slot.expert >= 0) sorted.token_of_row[slot.row] = slot.token;
    const int no_row = slot.expert == Choices::kSkipped ? -1 : INT32_MAX;
    sorted.row_of_slot[slot.choice * choices.tokens + slot.token] =
        slot.expert >= 0 ? slot.row : no_row;
  });
}

}  // namespace

void run(const ExpertsTask& given, Workspace& workspace, Queue queue) {
  ExpertsTask task = given;
  const Choices& choices = task.choices;
  const int64_t rows = choices.slots();
  if (rows == 0) return;
  const Gpu gpu(queue);
  const Workload workload{rows, double(rows) / choices.all_experts, choices.top_k};
  const Kernels kernels = choose_kernels(gpu, workspace, task.weights, workload);
  if (const auto plan =
          hopper::gemv::plan(gpu, kernels, task.weights, choices.tokens, choices.top_k)) {
    return hopper::gemv::run(gpu, workspace, kernels, *plan, task);
  }

  int* token_of_row = allocate<int>(workspace, 2 * rows);
  int* row_of_slot = token_of_row + rows;
  const FfnPlan ffn(gpu, workspace, kernels, task.weights,
                    {task.input, choices.tokens, token_of_row}, workload, nullptr);
  const Chunks chunks = Chunks::cut(gpu, workspace, choices);
  const HeadStart head_start(gpu, task.weights);
  gpu.launch(sort_kernel,
             {chunks.count + 1 + head_start.blocks, kSortThreads,
              BlockSort::shared_bytes(choices.local_experts)},
             choices, chunks, SortedSlots{token_of_row, row_of_slot}, ffn.schedule(), ffn.tiling(),
             head_start);
  ffn.run();

  CombineTask sum{};
  sum.tokens = choices.tokens;
  sum.top_k = choices.top_k;
  sum.hidden = task.weights.hidden();
  sum.rows = rows;
  sum.dtype = task.weights.dtype;
  sum.input = ffn.result().data;
  sum.input_pitch = ffn.result().pitch;
  sum.weights = task.slot_weights;
  sum.row_of_slot = row_of_slot;
  sum.addend = task.addend;
  sum.output = task.output;
  sum.slots_precede_input = true;
  combine(gpu, sum);
}

}  // namespace moe::cuda
