// Sorts the slots' indices, runs the FFN on tokens gathered in place, and combines.
#include "cuda/ffn/plan.cuh"
#include "cuda/ffn/routed_tokens.cuh"
#include "cuda/ffn/schedule.cuh"
#include "cuda/permute/combine.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {
namespace {

struct SortedSlots {
  int* token_of_row;
  int* row_of_slot;     // [k,T], as the combine wants it
  float* scale_of_row;  // optional
  Reals slot_weights;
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
        expert_bytes(matrix_bytes(all.format, all.up_gate)),
        blocks(gpu.generation() >= 9
                   ? std::min<int64_t>(kBytes, kMostExperts * expert_bytes) / kBytesPerBlock
                   : 0) {}

  __device__ void fetch(const Choices& choices, int block) const {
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
    PrefetchRange{weights + expert * expert_bytes + inside, kBytesPerWarp}.fetch(0, 1);
  }
};

// One block more than there are chunks writes the schedule while the others place their slots.
__global__ void __launch_bounds__(kSortThreads, 2)
    sort_and_schedule_kernel(Choices choices, Chunks chunks, SortedSlots sorted, Schedule* schedule,
                             RowTiling tiling, HeadStart head_start) {
  if (blockIdx.x > chunks.count) return head_start.fetch(choices, blockIdx.x - chunks.count - 1);
  BlockSort sort(choices, chunks, blockIdx.x);
  await_inputs();
  admit_next_kernel();
  const int rows = sort.count_and_scan();
  if (blockIdx.x == chunks.count) {
    if (sorted.scale_of_row && threadIdx.x < kRowScalesPadding)
      sorted.scale_of_row[rows + threadIdx.x] = 1.0f;
    write_schedule(schedule, choices.local_experts, tiling, [&](int expert) {
      return RowRange{sort.first_row(expert), sort.count(expert)};
    });
    return;
  }
  sort.place([&](const BlockSort::Placed& slot) {
    if (slot.expert >= 0) sorted.token_of_row[slot.row] = slot.token;
    if (slot.expert >= 0 && sorted.scale_of_row) {
      const float weight = sorted.slot_weights[slot.token * choices.top_k + slot.choice];
      sorted.scale_of_row[slot.row] = goes_on_row(weight) ? weight : 1.0f;
    }
    const int no_row = slot.expert == Choices::kSkipped ? -1 : INT32_MAX;
    sorted.row_of_slot[slot.choice * choices.tokens + slot.token] =
        slot.expert >= 0 ? slot.row : no_row;
  });
}

}  // namespace

Workload workload_of(const ExpertsTask& task) {
  const Choices& choices = task.choices;
  return {choices.tokens,       choices.top_k, double(choices.slots()) / choices.all_experts,
          task.batch_invariant, false,         task.input};
}

void enqueue(const Gpu& gpu, const KernelChoice& choice, const RoutedTokens& task) {
  if (choice.gemv) return choice.gemv(gpu, choice.gemv_plan, task);
  const Choices& choices = task.choices;
  const int64_t rows = choices.slots(), hidden = task.weights.hidden();
  const bool scales_rows = task.weights.dtype == DType::kFloat16;
  int* indices = gpu.allocate<int>(3 * rows + kRowScalesPadding);
  const SortedSlots sorted{indices, indices + rows,
                           scales_rows ? reinterpret_cast<float*>(indices + 2 * rows) : nullptr,
                           task.slot_weights};
  const GroupedPlan ffn(gpu, choice, workload_of(task), task.weights, task.shared,
                        {sorted.token_of_row, sorted.row_of_slot, sorted.scale_of_row});
  const Chunks chunks = Chunks::cut(gpu, choices);
  const HeadStart head_start(gpu, task.weights);
  gpu.launch(sort_and_schedule_kernel,
             {chunks.count + 1 + head_start.blocks, kSortThreads,
              BlockSort::shared_bytes(choices.local_experts)},
             choices, chunks, sorted, ffn.schedule(), ffn.tiling(), head_start);
  ffn.run();

  CombineTask sum{};
  sum.tokens = choices.tokens;
  sum.top_k = choices.top_k;
  sum.hidden = hidden;
  sum.rows = rows;
  sum.dtype = task.weights.dtype;
  sum.input = ffn.result().data;
  sum.input_pitch = ffn.result().pitch / 2;
  sum.weights = task.slot_weights;
  sum.row_of_slot = sorted.row_of_slot;
  sum.addend = task.shared ? ffn.shared_result().data : task.addend;
  sum.addend_pitch = task.shared ? ffn.shared_result().pitch / 2 : hidden;
  sum.addend_weights = task.shared_gates;
  sum.rows_are_scaled = scales_rows;
  sum.output = task.output;
  sum.slots_precede_input = true;
  combine(gpu, sum);
}

void enqueue(const Gpu& gpu, const ExpertsTask& task) {
  if (task.choices.slots() == 0) return;
  enqueue(gpu, choose_kernels(gpu, task.weights, workload_of(task)), {task});
}

}  // namespace moe::cuda
