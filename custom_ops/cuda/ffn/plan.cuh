// What the FFN and the fused layer have in common: the tiled kernel and its scratch memory.
#pragma once

#include "cuda/ffn/kernels.cuh"

namespace moe::cuda {

class FfnPlan {
 public:
  // The result has `rows` rows. It goes to `output`, which must be aligned, or else to scratch.
  FfnPlan(const Gpu& gpu, Workspace& workspace, const Kernels& kernels, const ExpertWeights& weights, int64_t rows, void* output);

  // Row r is computed from input[source_rows[r]], or from input[r] if there are none.
  void set_input(const void* input, int64_t input_rows, const int* source_rows);

  // To be filled by write_schedule before run().
  Schedule* schedule() const { return problem_.schedule; }
  int tile_rows() const { return problem_.tile_rows; }

  void run() const { launch_(gpu_, problem_); }
  Rows result() const { return problem_.down.output; }

 private:
  const Gpu& gpu_;
  void (*launch_)(const Gpu&, const FfnProblem&);
  FfnProblem problem_;
};

}  // namespace moe::cuda
