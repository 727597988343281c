#include <cstring>
#include <utility>

#include "cpu/backend.h"
#include "cpu/expert_order.h"
#include "cpu/memory.h"
#include "cpu/pipeline.h"

namespace moe::cpu {

void run(const ExpertsTask& task, Workspace& workspace) {
  const Choices& choices = task.choices;
  const DType dtype = task.weights.dtype;
  const int64_t hidden = task.weights.hidden(), row_bytes = hidden * size_of(dtype);
  const ExpertOrder order(choices, "topk_idx");

  constexpr int32_t kNoRow = -1;
  std::vector<RowUse> uses(order.start(choices.local_experts));
  order.for_each_slot([&](int64_t token, int choice, int, int32_t row) {
    const float weight = task.slot_weights[token * choices.top_k + choice];
    uses[row] = {static_cast<int32_t>(token), weight, false, false};
  });
  std::vector<int32_t> last_row(choices.tokens, kNoRow);
  for (size_t row = 0; row < uses.size(); ++row) {
    uses[row].is_first = std::exchange(last_row[uses[row].token], row) == kNoRow;
  }

  prefer_huge_pages(task.output, choices.tokens * row_bytes);
  for (int64_t token = 0; token < choices.tokens; ++token) {
    void* output = element(task.output, dtype, token * hidden);
    if (last_row[token] != kNoRow) {
      uses[last_row[token]].is_last = true;
    } else if (task.addend) {
      std::memcpy(output, element(task.addend, dtype, token * hidden), row_bytes);
    } else {
      std::memset(output, 0, row_bytes);
    }
  }

  Pipeline pipeline{task.weights,         {},          task.input, task.output,
                    task.batch_invariant, uses.data(), task.addend};
  for (int expert = 0; expert < choices.local_experts; ++expert) {
    const int64_t count = order.start(expert + 1) - order.start(expert);
    if (count > 0) pipeline.spans.push_back({expert, order.start(expert), count});
  }
  if (choices.top_k > 1)
    pipeline.partial_sums = allocate<float>(workspace, choices.tokens * hidden);
  run(pipeline, workspace);
}

}  // namespace moe::cpu
