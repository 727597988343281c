// The arguments that describe a stack of experts, which all expert ops share, with their checks.
#pragma once

#include <string>
#include <tuple>

#include "core/tasks.h"

namespace moe {

WeightFormat parse_weight_format(const char* name, const std::string& text);

// How a matrix whose shape has the layout `shaped` lies in memory.
WeightLayout layout_in_memory(const Matrices& weight, WeightLayout shaped, bool may_be_transposed);

struct ProjectionArguments {
  Matrices weight;
  OptionalTensor bias;
  OptionalTensor scale;
  OptionalTensor zero_point;
  OptionalTensor global_scale;
};

struct ExpertArguments {
  static constexpr Names<10> kInputs = {"up_gate_proj_weight",       "down_proj_weight",
                                        "up_gate_proj_bias",         "down_proj_bias",
                                        "up_gate_proj_scale",        "down_proj_scale",
                                        "up_gate_proj_zero_point",   "down_proj_zero_point",
                                        "up_gate_proj_global_scale", "down_proj_global_scale"};
  static constexpr Names<3> kOptions = {"quant_method", "activation", "options"};

  ProjectionArguments up_gate;
  ProjectionArguments down;
  std::string quant_method;
  std::string activation;
  std::string options;  // weight_layout, gate_layout and the activation's parameters

  auto matrices() { return std::tie(up_gate.weight, down.weight); }
  auto optional_tensors() {
    return std::tie(up_gate.bias, down.bias, up_gate.scale, down.scale, up_gate.zero_point,
                    down.zero_point, up_gate.global_scale, down.global_scale);
  }
  auto settings() { return std::tie(quant_method, activation, options); }
  auto arguments() { return std::tuple_cat(matrices(), optional_tensors(), settings()); }

  // Returns E.
  int64_t check_shapes(const Tensor& input) const;
  void check_dtypes(const Tensor& input) const;
  ExpertWeights view(const Tensor& input) const;
};

}  // namespace moe
