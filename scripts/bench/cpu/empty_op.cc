// The least that a Paddle custom op can cost: one input, and one output that is never written.
#include "paddle/extension.h"

std::vector<paddle::Tensor> empty_op(const paddle::Tensor& x) { return {paddle::empty_like(x)}; }

PD_BUILD_OP(empty_op).Inputs({"x"}).Outputs({"out"}).SetKernelFn(PD_KERNEL(empty_op));
