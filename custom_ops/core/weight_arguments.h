// The weight arguments that all expert ops share, with their checks.
#pragma once

#include <string>

#include "core/tasks.h"

namespace moe {

WeightFormat parse_weight_format(const char* name, const std::string& text);

struct WeightArguments {
  Tensor up_gate;
  Tensor down;
  OptionalTensor up_gate_bias;
  OptionalTensor down_bias;
  OptionalTensor up_gate_scale;
  OptionalTensor down_scale;
  std::string quant_method;
  std::string activation;

  // Returns E.
  int64_t check_shapes(const Tensor& input) const;
  void check_dtypes(const Tensor& input) const;
  ExpertWeights view(const Tensor& input) const;
};

}  // namespace moe
