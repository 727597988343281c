// The gradient op of every op. It only raises: without one, Paddle drops the gradient silently.
#pragma once

#include <string>
#include <vector>

#include "adapter.h"

namespace moe::paddle_binding {

template <class Op>
std::vector<std::string> gradient_names() {
  std::vector<std::string> names = input_names<Op>();
  for (std::string& name : names) name = paddle::Grad(name);
  return names;
}

template <class Op>
void refuse_gradient(paddle::CustomOpKernelContext*) {
  raise(common::ErrorCode::UNIMPLEMENTED,
        std::string("fastdeploy_moe is for inference only: backward() reached ") + Op::kName +
            ", which has no gradient");
}

}  // namespace moe::paddle_binding
