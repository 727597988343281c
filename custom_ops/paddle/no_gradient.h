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

inline void refuse_gradient(paddle::CustomOpKernelContext*) {
  raise(common::ErrorCode::UNIMPLEMENTED,
        "fastdeploy_moe is for inference only: backward() reached an op that has no gradient");
}

}  // namespace moe::paddle_binding
