// A grouped kernel with its scratch memory.
#pragma once

#include "cuda/ffn/choice.cuh"

namespace moe::cuda {

struct GroupedRows {
  const int* source_rows = nullptr;  // optional: row r is made from token source_rows[r]
  const int* row_of_slot =
      nullptr;  // with that, its inverse [k,T]; out of range if there is no row
  const float* row_scales = nullptr;  // optional: row r is multiplied by this
  Indices used = {};                  // with gaps, the rows in use at the start of each expert's
  void* output = nullptr;             // with aligned rows; if absent, the result goes to scratch
};

class GroupedPlan {
 public:
  GroupedPlan(const Gpu& gpu, const KernelChoice& choice, const Workload& workload,
              const ExpertWeights& weights, const std::optional<ExpertWeights>& shared,
              const GroupedRows& rows);

  // To be filled by the kernel launched just before run(), with write_schedule.
  Schedule* schedule() const { return problem_.schedule; }
  RowTiling tiling() const { return problem_.tiling; }

  // Converts the input first, if the kernel cannot read it as it is.
  void run() const;
  Rows result() const { return problem_.routed.down.output; }
  Rows shared_result() const { return problem_.shared.down.output; }

 private:
  const Gpu& gpu_;
  GroupedKernel kernel_;
  DType dtype_;
  Indices used_;
  const int* row_of_slot_ = nullptr;  // if the tokens are copied to their rows as they are rounded
  GroupedProblem problem_;
};

}  // namespace moe::cuda
