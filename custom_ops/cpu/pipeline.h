// Takes rows through their experts' two matrices, on all threads.
#pragma once

#include <vector>

#include "core/tasks.h"

namespace moe::cpu {

// Consecutive rows of one expert.
struct RowSpan {
  int expert;
  int64_t first;
  int64_t count;
};

// The token that a row reads and adds to. A token's rows are summed in ascending order.
struct RowUse {
  int32_t token;
  float weight;
  bool is_first;
  bool is_last;
};

struct Pipeline {
  const ExpertWeights& weights;
  std::vector<RowSpan> spans;  // in ascending order
  const void* input;           // [T,H]
  void* output;                // out [T,H], for the tokens that have a row
  bool batch_invariant;
  // Without `uses`, each row is a token of its own.
  const RowUse* uses = nullptr;
  const void* addend = nullptr;   // [T,H], optional
  float* partial_sums = nullptr;  // [T,H], if any token has two rows
};

void run(const Pipeline& pipeline, Workspace& workspace);

}  // namespace moe::cpu
