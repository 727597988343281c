// The fused layer: sort the slots' indices, run the FFN on tokens gathered in place, and combine.
#include "cuda/combine.cuh"
#include "cuda/ffn/plan.cuh"
#include "cuda/ffn/schedule.cuh"
#include "cuda/hopper/gemv.cuh"

namespace moe::cuda {
namespace {

struct ExpertsSink {
  Choices choices;
  int* token_of_row;
  int* row_of_slot;  // [k,T], as the combine wants it
  Schedule* schedule;
  int tile_rows;

  __device__ int padded(int count) const { return count; }

  __device__ void place(int slot, int expert, int row) const {
    const int token = slot / choices.top_k, j = slot % choices.top_k;
    if (expert >= 0) token_of_row[row] = token;
    row_of_slot[j * choices.tokens + token] = expert >= 0 ? row : expert == Choices::kSkipped ? -1 : INT32_MAX;
  }

  __device__ void finish(const ExpertRows& rows) const {
    if (!is_last_block()) return;
    write_schedule(schedule, choices.local_experts, tile_rows,
                   [&](int expert) { return RowRange{rows.first[expert], rows.count[expert]}; });
  }
};

}  // namespace

void run(const ExpertsTask& task, Workspace& workspace, Queue queue) {
  const Choices& choices = task.choices;
  const int64_t rows = choices.slots();
  if (rows == 0) return;
  const Gpu gpu(queue);
  if (uses_hopper(gpu) && hopper::prefers_gemv(task.weights, choices.tokens, choices.top_k)) {
    return hopper::run_as_gemv(gpu, workspace, task);
  }

  FfnPlan ffn(gpu, workspace, task.weights, rows, nullptr);
  int* token_of_row = allocate<int>(workspace, 2 * rows);
  int* row_of_slot = token_of_row + rows;
  ffn.set_input(task.input, choices.tokens, token_of_row);
  sort_by_expert(gpu, workspace, choices,
                 ExpertsSink{choices, token_of_row, row_of_slot, ffn.schedule(), ffn.tile_rows()});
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
