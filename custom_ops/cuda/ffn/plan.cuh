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
  FfnPlan(const Gpu& gpu, Workspace& workspace, const Kernels& kernels,
          const ExpertWeights& weights, const FfnInput& input, Workload workload, void* output);

  // To be filled by the kernel launched just before run(), with write_schedule.
  Schedule* schedule() const { return problem_.schedule; }
  RowTiling tiling() const {
    return {problem_.tile_rows, problem_.up.input.scales ? kFloat8RowStep : kRowStep};
  }

  // Converts the input first, if the kernel cannot read it as it is.
  void run() const;
  Rows result() const { return problem_.down.output; }

 private:
  const Gpu& gpu_;
  void (*launch_)(const Gpu&, const FfnProblem&);
  DType dtype_;
  FfnInput input_;
  FfnProblem problem_;
};

}  // namespace moe::cuda
