// The router's float32 product. As one op it is out of reach of AMP, which would narrow it.
#pragma once

#include <tuple>

#include "adapter.h"
#include "core/checks.h"

#ifdef MOE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace moe::paddle_binding {

// Like the ops of core/ops.h, but only the CPU has a kernel of ours for it.
struct RouterLogits {
  static constexpr const char* kName = "moe_router_logits";
  static constexpr ops::Names<3> kInputs = {"x", "gate_weight", "gate_bias"};
  static constexpr ops::Names<0> kOptions = {};

  Tensor x;
  Tensor gate_weight;
  OptionalTensor gate_bias;

  auto arguments() { return std::tie(x, gate_weight, gate_bias); }

  ops::Shapes<1> output_shapes() const {
    expect_token_rows(x, "H");
    expect_rank(gate_weight, "[H, E]", 2);
    const int64_t experts = gate_weight.shape[1];
    expect_shape(gate_weight, "[H, E]", {x.shape.back(), experts});
    if (gate_bias) expect_shape(*gate_bias, "[E]", {experts});
    if (x.shape.rank() == 2) return {Shape{x.shape[0], experts}};
    return {Shape{x.shape[0], x.shape[1], experts}};
  }

  ops::DTypes<1> output_dtypes() const {
    expect_activation_dtype(x);
    expect_dtype(gate_weight, {DType::kFloat32});
    expect_dtype(gate_bias, {DType::kFloat32});
    return {DType::kFloat32};
  }

  cpu::RouterTask task(void* logits) const {
    const Projection gate{gate_weight.shape[0], gate_weight.shape[1], gate_weight.data,
                          data_or_null(gate_bias)};
    return {x.shape.rows(), x.dtype, x.data, gate, static_cast<float*>(logits)};
  }
};

inline paddle::Tensor logits_by_paddle(const paddle::Tensor& x, const paddle::Tensor& weight,
                                       const paddle::Tensor& bias) {
  namespace api = paddle::experimental;
  constexpr paddle::DataType kFloat32 = paddle::DataType::FLOAT32;
#ifdef MOE_WITH_CUDA
  // Paddle's kernels expect their device to be current, and a new thread starts on device 0.
  if (x.is_gpu()) cudaSetDevice(x.place().GetDeviceId());
#endif
  const paddle::Tensor logits =
      api::matmul(x.dtype() == kFloat32 ? x : api::cast(x, kFloat32), weight, false, false);
  return bias.defined() ? api::add(logits, bias) : logits;
}

template <>
inline void kernel<RouterLogits>(paddle::CustomOpKernelContext* context) {
  with_paddle_errors([&] {
    Framework framework(*context);
    auto op = parse<RouterLogits>([&](size_t i) { return framework.input(i); }, {});
    const auto [shape] = op.output_shapes();
    const auto [dtype] = op.output_dtypes();
    const Device device = common_device(op);
    if (shape.rows() == 0 || shape.back() == 0) {
      framework.new_output(shape, dtype);
    } else if (device.kind == Device::kCpu) {
      cpu::run(op.task(framework.new_output(shape, dtype)), framework);
    } else {
      paddle::AssignTensorImpl(
          logits_by_paddle(context->InputAt(0), context->InputAt(1), context->InputAt(2)),
          context->MutableOutputAt(0));
    }
  });
}

}  // namespace moe::paddle_binding
