// The router's float32 product, by Paddle's own kernels on either device. As one op it is out of
// reach of AMP, which would narrow it, and of a predictor's oneDNN ops, which fail on no tokens.
#pragma once

#include <tuple>
#include <vector>

#include "adapter.h"

#ifdef MOE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace moe::paddle_binding {

// Only a signature: the caller checks the arguments, as it does for the other frameworks.
struct RouterLogits {
  static constexpr const char* kName = "moe_router_logits";
  static constexpr ops::Names<3> kInputs = {"x", "gate_weight", "gate_bias"};

  Tensor x;
  Tensor gate_weight;
  OptionalTensor gate_bias;

  auto arguments() { return std::tie(x, gate_weight, gate_bias); }

  static std::vector<Sizes> shapes(const std::vector<Sizes>& inputs,
                                   const std::vector<std::vector<Sizes>>& = {},
                                   const Attributes& = {}) {
    Sizes logits = inputs[0];
    logits.back() = inputs[1].back();
    return {logits};
  }

  static std::vector<paddle::DataType> dtypes(const std::vector<paddle::DataType>&,
                                              const std::vector<std::vector<paddle::DataType>>&,
                                              const Attributes&) {
    return {paddle::DataType::FLOAT32};
  }

  static paddle::Tensor compute(const paddle::Tensor& x, const paddle::Tensor& weight,
                                const paddle::Tensor& bias) {
    namespace api = paddle::experimental;
    constexpr paddle::DataType kFloat32 = paddle::DataType::FLOAT32;
    if (x.numel() == 0) {
      return api::empty(shapes({x.shape(), weight.shape()})[0], kFloat32, x.place());
    }
#ifdef MOE_WITH_CUDA
    // Paddle's kernels expect their device to be current, and a new thread starts on device 0.
    if (x.is_gpu()) cudaSetDevice(x.place().GetDeviceId());
#endif
    const paddle::Tensor logits =
        api::matmul(x.dtype() == kFloat32 ? x : api::cast(x, kFloat32), weight, false, false);
    return bias.defined() ? api::add(logits, bias) : logits;
  }

  static void kernel(paddle::CustomOpKernelContext* context) {
    paddle::AssignTensorImpl(compute(context->InputAt(0), context->InputAt(1), context->InputAt(2)),
                             context->MutableOutputAt(0));
  }
};

}  // namespace moe::paddle_binding
