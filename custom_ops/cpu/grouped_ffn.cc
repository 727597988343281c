#include <cstring>

#include "cpu/backend.h"
#include "cpu/memory.h"
#include "cpu/pipeline.h"

namespace moe::cpu {
namespace {

std::vector<RowSpan> spans_of(const FfnTask& task) {
  if (task.layout == RowLayout::kOneExpert) return {{0, 0, task.rows}};
  std::vector<RowSpan> spans(task.weights.experts);
  const int64_t capacity = task.rows / task.weights.experts;
  for (int expert = 0; expert < task.weights.experts; ++expert) {
    const int64_t count = task.counts[expert];
    if (task.layout == RowLayout::kPadded) {
      require(count >= 0 && count <= capacity, "tokens_expert_prefix_sum must hold counts of 0 to ",
              capacity, ", but holds ", count);
      spans[expert] = {expert, expert * capacity, count};
    } else {
      const int64_t first = expert ? task.counts[expert - 1] : 0;
      require(count >= first && count <= task.rows,
              "tokens_expert_prefix_sum must rise from 0 to at most the ", task.rows,
              " rows, but holds ", count, " after ", first);
      spans[expert] = {expert, first, count - first};
    }
  }
  return spans;
}

}  // namespace

void run(const FfnTask& task, Workspace& workspace) {
  const Pipeline pipeline{task.weights, spans_of(task), task.input, task.output,
                          task.batch_invariant};
  if (task.layout != RowLayout::kPadded) {
    const int64_t row_bytes = task.weights.hidden() * size_of(task.weights.dtype);
    const int64_t used = pipeline.spans.back().first + pipeline.spans.back().count;
    prefer_huge_pages(task.output, task.rows * row_bytes);
    if (used < task.rows) {
      std::memset(static_cast<char*>(task.output) + used * row_bytes, 0,
                  (task.rows - used) * row_bytes);
    }
  }
  run(pipeline, workspace);
}

}  // namespace moe::cpu
