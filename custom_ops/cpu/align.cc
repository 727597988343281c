#include <algorithm>

#include "cpu/backend.h"
#include "cpu/expert_order.h"

namespace moe::cpu {

void run(const AlignTask& task, Workspace&) {
  const Choices& choices = task.choices;
  const ExpertOrder order(choices, "topk_ids", task.block_size);
  *task.padded_total = order.start(choices.local_experts);

  std::fill_n(task.sorted_slots, task.capacity, choices.slots());
  order.for_each_slot([&](int64_t token, int choice, int, int32_t row) {
    task.sorted_slots[row] = token * choices.top_k + choice;
  });

  std::fill_n(task.block_experts, ceil_div(task.capacity, task.block_size), -1);
  for (int expert = 0; expert < choices.local_experts; ++expert) {
    std::fill(task.block_experts + order.start(expert) / task.block_size,
              task.block_experts + order.start(expert + 1) / task.block_size, expert);
  }
}

}  // namespace moe::cpu
