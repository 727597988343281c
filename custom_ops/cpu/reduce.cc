#include "cpu/backend.h"
#include "cpu/choice.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace moe::cpu {
namespace {

void check_indices(const ReduceTask& task) {
  for (int64_t token = 0; token < task.tokens; ++token) {
    for (int choice = 0; choice < task.top_k; ++choice) {
      const int64_t row = task.row_of_slot[choice * task.tokens + token];
      const int64_t id = task.ids[token * task.top_k + choice];
      if (row < 0 || id < 0) continue;
      require(row < task.rows, "permute_indices_per_token must be below the ", task.rows,
              " rows of ffn_out, but holds ", row);
      require(!task.bias || id < task.experts, "top_k_indices must be below the ", task.experts,
              " experts, but holds ", id);
    }
  }
}

}  // namespace

void run(const ReduceTask& task, Workspace&) {
  const Kernels& kernels = choose_kernels();
  check_indices(task);
  const int64_t row_bytes = task.hidden * size_of(task.dtype);
  prefer_huge_pages(task.output, task.tokens * row_bytes);
  for_each_range(task.tokens, (task.top_k + 1.0) * row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) kernels.reduce(task, token);
  });
}

}  // namespace moe::cpu
