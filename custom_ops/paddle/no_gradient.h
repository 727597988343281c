// The gradient op of every op. It only raises: without one, Paddle drops the gradient silently.
#pragma once

#include <string>
#include <vector>

#include "adapter.h"

namespace moe::paddle_binding {

template <class Op>
std::vector<std::string> gradient_names() {
  return input_names<Op>(paddle::kGradTensorSuffix);
}

template <class Op>
void refuse_gradient(paddle::CustomOpKernelContext*) {
  raise(common::ErrorCode::UNIMPLEMENTED,
        std::string("fastdeploy_moe is for inference only: backward() reached ") + Op::kName +
            ", which has no gradient");
}

template <class Description>
std::vector<Description> like_inputs(const std::vector<Description>& inputs,
                                     const std::vector<std::vector<Description>>&,
                                     const Attributes&) {
  return inputs;
}

}  // namespace moe::paddle_binding
