// The matrix kernels that exist, and the one place that chooses among them.
#pragma once

#include <optional>
#include <vector>

#include "cuda/ffn/problem.cuh"
#include "cuda/ffn/sm90/gemv/plan.cuh"

namespace moe::cuda {

// Both GEMMs, on rows that are sorted by expert.
struct GroupedKernel {
  int (*tile_rows)(const Workload&) = nullptr;
  void (*launch)(const Gpu&, const GroupedProblem&) = nullptr;
  int row_step = 0;
};

// The experts of a layer, with its shared expert if the kernels take that too.
struct RoutedTokens : ExpertsTask {
  std::optional<ExpertWeights> shared = {};
  const float* shared_gates = nullptr;  // [T], optional: weigh its output, or else the addend
  int64_t prefetched_bytes = 0;         // of its weights, by the kernels before
};

// Both GEMMs and the combine, for a few slots. Absent ids are 0, and absent weights 1.
using GemvKernel = void (*)(const Gpu&, const sm90::gemv::Plan&, const RoutedTokens&);

// Each kernel's folder has an instances.cu, which is compiled once for each decoder.
namespace sm80 {
struct GroupedKernels {  // by the size of their tiles; the last may be absent
  GroupedKernel small, medium, large;
};

template <class Decoder>
GroupedKernels grouped_kernels();
}  // namespace sm80

namespace sm90 {
struct GroupedKernels {  // any may be absent
  GroupedKernel general, deep_stages, fp8_tensor_cores;
};

template <class Decoder>
GroupedKernels grouped_kernels();
template <class Decoder>
GemvKernel gemv_kernel();  // may be absent
}  // namespace sm90

struct KernelChoice {
  GroupedKernel grouped = {};
  bool fp8_activations = false;
  GemvKernel gemv = nullptr;  // in place of `grouped`
  sm90::gemv::Plan gemv_plan = {};
  bool takes_shared_expert = false;
};

// What last_choice() puts into words when it is asked.
struct ChoiceRecord {
  const char *kernel, *decoder, *reason;
  double rows_per_expert;
};
std::vector<ChoiceRecord>& choices_of_last_op();  // in this thread

// FASTDEPLOY_MOE_CUDA_PATH can insist on the Hopper kernels or on the portable ones.
KernelChoice choose_kernels(const Gpu& gpu, const ExpertWeights& weights, const Workload& workload,
                            const std::optional<ExpertWeights>& shared = {});

}  // namespace moe::cuda
