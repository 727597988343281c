// The matrix kernels, and the choice among them. Each weight format has a file of its own in
// hopper/instances and portable/instances, so that they compile in parallel.
#pragma once

#include <optional>

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

namespace hopper {
namespace gemv {
struct Plan;
}

template <class Format>
struct Gemv {
  static void launch(const Gpu& gpu, const ExpertsTask& task, const gemv::Plan& plan,
                     float* partial_sums);
};

template <class Format>
struct Ffn {
  static int tile_rows(Workload workload);
  static void launch(const Gpu& gpu, const FfnProblem& problem);
};
}  // namespace hopper

namespace portable {
template <class Format>
struct Ffn {
  static int tile_rows(Workload workload);
  static void launch(const Gpu& gpu, const FfnProblem& problem);
};
}  // namespace portable

struct Kernels {
  int (*tile_rows)(Workload);
  void (*ffn)(const Gpu&, const FfnProblem&);
  void (*gemv)(const Gpu&, const ExpertsTask&, const hopper::gemv::Plan&, float*);  // may be absent
  std::optional<Residuals> float8_inputs = {};
};

// The kernels for this GPU and these weights, which may be pointed at an aligned copy.
// FASTDEPLOY_MOE_CUDA_PATH can insist on the Hopper kernels or on the portable ones.
Kernels choose_kernels(const Gpu& gpu, Workspace& workspace, ExpertWeights& weights,
                       Workload workload);

}  // namespace moe::cuda
