// What the FFN and the fused layer have in common: the tiled kernel and its scratch memory.
#pragma once

#include "cuda/ffn/kernels.cuh"

namespace moe::cuda {

// Row r of the result is computed from row source_rows[r] of these, or from row r if there are
// none.
struct FfnInput {
  const void* data;
  int64_t rows;
  const int* source_rows;
};

class FfnPlan {
 public:
  // The result goes to `output`, whose rows must be aligned, or else to scratch.
  // If the kernel cannot read the input as it is, this launches its conversion.
  FfnPlan(const Gpu& gpu, Workspace& workspace, const Kernels& kernels,
          const ExpertWeights& weights, const FfnInput& input, Workload workload, void* output);

  // To be filled by write_schedule before run().
  Schedule* schedule() const { return problem_.schedule; }
  RowTiling tiling() const {
    return {problem_.tile_rows, problem_.up.input.scales ? kFloat8RowStep : kRowStep};
  }

  void run() const { launch_(gpu_, problem_); }
  Rows result() const { return problem_.down.output; }

 private:
  const Gpu& gpu_;
  void (*launch_)(const Gpu&, const FfnProblem&);
  FfnProblem problem_;
};

}  // namespace moe::cuda
