// The router's float32 product. As one op it is out of reach of AMP, which would narrow it.
#pragma once

#include <tuple>
#include <vector>

#include "adapter.h"
#include "core/checks.h"

#ifdef MOE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace moe::paddle_binding {

// The caller checks the shapes too, as it does for the other frameworks.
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

  static void kernel(paddle::CustomOpKernelContext* context) {
    const paddle::Tensor& x = context->InputAt(0);
    if (!x.is_cpu()) {
      return paddle::AssignTensorImpl(by_paddle(x, context->InputAt(1), context->InputAt(2)),
                                      context->MutableOutputAt(0));
    }
    with_paddle_errors([&] {
      Framework framework(*context);
      parse<RouterLogits>([&](size_t i) { return framework.input(i); }, {}).run_on_cpu(framework);
    });
  }

  void run_on_cpu(Framework& framework) {
    common_device(*this);
    expect_activation_dtype(x);
    expect_dtype(gate_weight, {DType::kFloat32});
    expect_dtype(gate_bias, {DType::kFloat32});
    expect_token_rows(x, "H");
    expect_rank(gate_weight, "[H, E]", 2);
    Sizes sizes(x.shape.begin(), x.shape.end());
    const int64_t hidden = sizes.back(), experts = gate_weight.shape[1];
    expect_shape(gate_weight, "[H, E]", {hidden, experts});
    if (gate_bias) expect_shape(*gate_bias, "[E]", {experts});

    const int64_t tokens = sizes[0] * (sizes.size() == 3 ? sizes[1] : 1);
    sizes.back() = experts;
    void* logits = framework.new_output(Shape(sizes.data(), sizes.size()), DType::kFloat32);
    if (!logits) return;
    const Projection gate{hidden, experts, gate_weight.data, gate_bias ? gate_bias->data : nullptr};
    cpu::run(cpu::RouterTask{tokens, x.dtype, x.data, gate, static_cast<float*>(logits)},
             framework);
  }

  static paddle::Tensor by_paddle(const paddle::Tensor& x, const paddle::Tensor& weight,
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
};

}  // namespace moe::paddle_binding
