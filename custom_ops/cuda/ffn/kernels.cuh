// The kernels that run an FfnProblem, one for each weight format. Each format has a file of its own
// in hopper/instances and portable/instances, so that they compile in parallel.
#pragma once

#include "cuda/ffn/problem.cuh"

namespace moe::cuda {

namespace hopper {
template <class Format>
struct Ffn {
  static int tile_rows(int64_t rows, int experts);
  static void launch(const Gpu& gpu, const FfnProblem& problem);
};
}  // namespace hopper

namespace portable {
template <class Format>
struct Ffn {
  static int tile_rows(int64_t rows, int experts);
  static void launch(const Gpu& gpu, const FfnProblem& problem);
};
}  // namespace portable

}  // namespace moe::cuda
