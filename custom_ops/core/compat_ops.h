// The functions that FastDeploy and paddle.incubate had first. Each is an op of core/ops.h under
// that function's own argument names, so that an error names what the caller passed.
#pragma once

#include "core/ops.h"

namespace moe::ops {

struct FusedExpertMoe : Block {
  static constexpr const char* kName = "fused_expert_moe";
  static constexpr Names<8> kInputs = {"input",
                                       "gate_weight",
                                       "up_gate_proj_weight",
                                       "down_proj_weight",
                                       "up_gate_proj_bias",
                                       "up_gate_proj_scale",
                                       "down_proj_bias",
                                       "down_proj_scale"};
  static constexpr Names<4> kOptions = {"quant_method", "moe_topk", "norm_topk_prob", "group_moe"};

  FusedExpertMoe();
  auto arguments() {
    return std::tie(router.x, router.gate_weight, routed.up_gate.weight, routed.down.weight,
                    routed.up_gate.bias, routed.up_gate.scale, routed.down.bias, routed.down.scale,
                    routed.quant_method, route.top_k, route.renormalize, route.group_moe);
  }
};

// Its gate_weight holds the logits. The outputs are the routing, then the result.
struct IncubateFusedMoe {
  static constexpr const char* kName = "incubate_fused_moe";
  static constexpr Names<8> kInputs = {"x",         "gate_weight", "ffn1_weight", "ffn2_weight",
                                       "ffn1_bias", "ffn1_scale",  "ffn2_bias",   "ffn2_scale"};
  static constexpr auto kOptions = FusedExpertMoe::kOptions;

  Tensor x;
  Route route;
  ExpertArguments weights;

  IncubateFusedMoe();
  auto arguments() {
    return std::tie(x, route.gating_output, weights.up_gate.weight, weights.down.weight,
                    weights.up_gate.bias, weights.up_gate.scale, weights.down.bias,
                    weights.down.scale, weights.quant_method, route.top_k, route.renormalize,
                    route.group_moe);
  }
  Shapes<3> output_shapes() const;
  DTypes<3> output_dtypes() const;
  std::tuple<RouteTask, ExpertsTask> task(const Outputs<3>& outputs) const;
};

struct IncubateDispatch : Dispatch {
  static constexpr const char* kName = "incubate_moe_dispatch";
  static constexpr Names<2> kInputs = {"x", "gating_output"};
  static constexpr Names<3> kOptions = {"moe_topk", "group_moe", "topk_only_mode"};

  IncubateDispatch();
  auto arguments() { return std::tie(input, gating_output, moe_topk, group_moe, topk_only_mode); }
};

struct IncubateFfn : Ffn {
  static constexpr const char* kName = "incubate_moe_ffn";
  static constexpr Names<7> kInputs = {"permute_input", "token_nums_per_expert",
                                       "ffn1_weight",   "ffn2_weight",
                                       "ffn1_bias",     "ffn1_scale",
                                       "ffn2_scale"};
  static constexpr Names<1> kOptions = {"quant_method"};

  IncubateFfn();
  auto arguments() {
    return std::tie(permute_input, tokens_expert_prefix_sum, weights.up_gate.weight,
                    weights.down.weight, weights.up_gate.bias, weights.up_gate.scale,
                    weights.down.scale, weights.quant_method);
  }
};

struct IncubateReduce : Reduce {
  static constexpr const char* kName = "incubate_moe_reduce";
  static constexpr Names<5> kInputs = {"ffn_out", "expert_scales_float",
                                       "permute_indices_per_token", "top_k_indices", "ffn2_bias"};
};

}  // namespace moe::ops
