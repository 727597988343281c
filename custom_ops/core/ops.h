// Every op, once: its arguments, its checks, the shapes and dtypes of its outputs, and its task.
//
// The bindings know nothing about any one op. They fill `arguments()` in order, tensors first, and
// name them from `kInputs` and `kOptions`. Exported graphs store these signatures, so they must not
// change.
#pragma once

#include <array>
#include <string>
#include <tuple>

#include "core/expert_arguments.h"
#include "core/tasks.h"

namespace moe::ops {

template <size_t N>
using Shapes = std::array<Shape, N>;
template <size_t N>
using DTypes = std::array<DType, N>;
template <size_t N>
using Outputs = std::array<Tensor, N>;

template <size_t N, size_t M>
constexpr Names<N + M> join(const Names<N>& first, const Names<M>& second) {
  Names<N + M> both{};
  for (size_t i = 0; i < N + M; ++i) both[i] = i < N ? first[i] : second[i - N];
  return both;
}

struct RouterLogits {
  static constexpr const char* kName = "moe_router_logits";
  static constexpr Names<3> kInputs = {"x", "gate_weight", "gate_bias"};
  static constexpr Names<0> kOptions = {};

  Tensor x;
  Matrices gate_weight;
  OptionalTensor gate_bias;

  auto arguments() { return std::tie(x, gate_weight, gate_bias); }
  Shapes<1> output_shapes() const;
  DTypes<1> output_dtypes() const;
  RouterTask task(const Outputs<1>& outputs) const;
};

struct Route {
  static constexpr const char* kName = "moe_route";
  static constexpr Names<2> kInputs = {"gating_output", "correction_bias"};
  static constexpr Names<7> kOptions = {"top_k",      "scoring",     "n_group",
                                        "topk_group", "renormalize", "routed_scaling_factor",
                                        "group_moe"};

  Tensor gating_output;
  OptionalTensor correction_bias;
  int64_t top_k;
  std::string scoring;
  int64_t n_group;
  int64_t topk_group;
  bool renormalize;
  float routed_scaling_factor;
  bool group_moe;
  std::string options;  // group_score
  const char* top_k_name = "top_k";

  auto settings() {
    return std::tie(top_k, scoring, n_group, topk_group, renormalize, routed_scaling_factor,
                    group_moe);
  }
  auto arguments() { return std::tuple_cat(std::tie(gating_output, correction_bias), settings()); }
  Shapes<2> output_shapes() const;
  DTypes<2> output_dtypes() const;
  RouteTask task(const Outputs<2>& outputs) const;
};

struct TopkSelect {
  static constexpr const char* kName = "moe_topk_select";
  static constexpr Names<2> kInputs = {"gating_logits", "bias"};
  static constexpr Names<2> kOptions = {"moe_topk", "apply_norm_weight"};

  Tensor gating_logits;
  OptionalTensor bias;
  int64_t moe_topk;
  bool apply_norm_weight;

  auto arguments() { return std::tie(gating_logits, bias, moe_topk, apply_norm_weight); }
  Shapes<2> output_shapes() const;
  DTypes<2> output_dtypes() const;
  RouteTask task(const Outputs<2>& outputs) const;
};

struct NoauxTc {
  static constexpr const char* kName = "noaux_tc";
  static constexpr Names<2> kInputs = {"scores", "scores_with_bias"};
  static constexpr Names<5> kOptions = {"n_group", "topk_group", "topk", "renormalize",
                                        "routed_scaling_factor"};

  Tensor scores;
  Tensor scores_with_bias;
  int64_t n_group;
  int64_t topk_group;
  int64_t topk;
  bool renormalize;
  float routed_scaling_factor;

  auto arguments() {
    return std::tie(scores, scores_with_bias, n_group, topk_group, topk, renormalize,
                    routed_scaling_factor);
  }
  Shapes<3> output_shapes() const;
  DTypes<3> output_dtypes() const;
  RouteTask task(const Outputs<3>& outputs) const;
};

struct Dispatch {
  static constexpr const char* kName = "moe_expert_dispatch";
  static constexpr Names<4> kInputs = {"input", "gating_output", "gating_correction_bias",
                                       "w4a8_in_scale"};
  static constexpr Names<4> kOptions = {"moe_topk", "group_moe", "moe_quant_type",
                                        "topk_only_mode"};

  Tensor input;
  Tensor gating_output;
  OptionalTensor gating_correction_bias;
  OptionalTensor w4a8_in_scale;
  int64_t moe_topk;
  bool group_moe;
  std::string moe_quant_type;
  bool topk_only_mode;

  auto arguments() {
    return std::tie(input, gating_output, gating_correction_bias, w4a8_in_scale, moe_topk,
                    group_moe, moe_quant_type, topk_only_mode);
  }
  Shapes<6> output_shapes() const;
  DTypes<6> output_dtypes() const;
  DispatchTask task(const Outputs<6>& outputs) const;
};

struct Ffn {
  static constexpr const char* kName = "moe_expert_ffn";
  static constexpr Names<7> kInputs = {
      "permute_input",     "tokens_expert_prefix_sum", "up_gate_proj_weight", "down_proj_weight",
      "up_gate_proj_bias", "up_gate_proj_scale",       "down_proj_scale"};
  static constexpr Names<3> kOptions = {"quant_method", "activation", "used_in_ep_low_latency"};

  Tensor permute_input;
  Tensor tokens_expert_prefix_sum;
  ExpertArguments weights;
  bool used_in_ep_low_latency;
  int64_t estimate_total_token_nums = -1;

  auto arguments() {
    return std::tie(permute_input, tokens_expert_prefix_sum, weights.up_gate.weight,
                    weights.down.weight, weights.up_gate.bias, weights.up_gate.scale,
                    weights.down.scale, weights.quant_method, weights.activation,
                    used_in_ep_low_latency);
  }
  Shapes<1> output_shapes() const;
  DTypes<1> output_dtypes() const;
  FfnTask task(const Outputs<1>& outputs) const;
};

// One expert (E = 1) applied to every token.
struct SharedExpert {
  static constexpr const char* kName = "moe_shared_expert";
  static constexpr Names<5> kInputs = {"x", "up_gate_proj_weight", "down_proj_weight",
                                       "up_gate_proj_scale", "down_proj_scale"};
  static constexpr Names<2> kOptions = {"quant_method", "activation"};

  Tensor x;
  ExpertArguments weights;

  auto arguments() {
    return std::tie(x, weights.up_gate.weight, weights.down.weight, weights.up_gate.scale,
                    weights.down.scale, weights.quant_method, weights.activation);
  }
  Shapes<1> output_shapes() const;
  DTypes<1> output_dtypes() const;
  FfnTask task(const Outputs<1>& outputs) const;
};

struct Reduce {
  static constexpr const char* kName = "moe_expert_reduce";
  static constexpr Names<5> kInputs = {"ffn_out", "top_k_weight", "permute_indices_per_token",
                                       "top_k_indices", "down_proj_bias"};
  static constexpr Names<2> kOptions = {"norm_topk_prob", "routed_scaling_factor"};

  Tensor ffn_out;
  Tensor top_k_weight;
  Tensor permute_indices_per_token;
  Tensor top_k_indices;
  OptionalTensor down_proj_bias;
  bool norm_topk_prob;
  float routed_scaling_factor;

  auto arguments() {
    return std::tie(ffn_out, top_k_weight, permute_indices_per_token, top_k_indices, down_proj_bias,
                    norm_topk_prob, routed_scaling_factor);
  }
  Shapes<1> output_shapes() const;
  DTypes<1> output_dtypes() const;
  ReduceTask task(const Outputs<1>& outputs) const;
};

struct Experts {
  static constexpr const char* kName = "moe_experts";
  static constexpr Names<11> kInputs = {"x",
                                        "topk_idx",
                                        "topk_weight",
                                        "up_gate_proj_weight",
                                        "down_proj_weight",
                                        "up_gate_proj_bias",
                                        "down_proj_bias",
                                        "up_gate_proj_scale",
                                        "down_proj_scale",
                                        "expert_map",
                                        "shared_output"};
  static constexpr Names<2> kOptions = {"quant_method", "activation"};

  Tensor x;
  Tensor topk_idx;
  Tensor topk_weight;
  ExpertArguments weights;
  OptionalTensor expert_map;
  OptionalTensor shared_output;  // like x: added before the one rounding
  bool batch_invariant = false;

  auto arguments() {
    return std::tie(x, topk_idx, topk_weight, weights.up_gate.weight, weights.down.weight,
                    weights.up_gate.bias, weights.down.bias, weights.up_gate.scale,
                    weights.down.scale, expert_map, shared_output, weights.quant_method,
                    weights.activation);
  }
  Shapes<1> output_shapes() const;
  DTypes<1> output_dtypes() const;
  ExpertsTask task(const Outputs<1>& outputs) const;
};

struct AlignBlockSize {
  static constexpr const char* kName = "moe_align_block_size";
  static constexpr Names<1> kInputs = {"topk_ids"};
  static constexpr Names<2> kOptions = {"num_experts", "block_size"};

  Tensor topk_ids;
  int64_t num_experts;
  int64_t block_size;

  auto arguments() { return std::tie(topk_ids, num_experts, block_size); }
  Shapes<3> output_shapes() const;
  DTypes<3> output_dtypes() const;
  AlignTask task(const Outputs<3>& outputs) const;
};

// The second versions have room for any routing, format and activation. The first ones remain for
// the graphs that were exported with them.

struct RouteV2 : Route {
  static constexpr const char* kName = "moe_route_v2";
  static constexpr auto kOptions = join(Route::kOptions, Names<1>{"routing_options"});

  auto arguments() { return std::tuple_cat(Route::arguments(), std::tie(options)); }
};

struct FfnV2 : Ffn {
  static constexpr const char* kName = "moe_expert_ffn_v2";
  static constexpr auto kInputs =
      join(Names<2>{"permute_input", "tokens_expert_prefix_sum"}, ExpertArguments::kInputs);
  static constexpr auto kOptions = join(
      ExpertArguments::kOptions, Names<2>{"used_in_ep_low_latency", "estimate_total_token_nums"});

  auto arguments() {
    return std::tuple_cat(std::tie(permute_input, tokens_expert_prefix_sum), weights.arguments(),
                          std::tie(used_in_ep_low_latency, estimate_total_token_nums));
  }
};

struct SharedExpertV2 : SharedExpert {
  static constexpr const char* kName = "moe_shared_expert_v2";
  static constexpr auto kInputs = join(Names<1>{"x"}, ExpertArguments::kInputs);
  static constexpr auto kOptions = ExpertArguments::kOptions;

  auto arguments() { return std::tuple_cat(std::tie(x), weights.arguments()); }
};

struct ExpertsV2 : Experts {
  static constexpr const char* kName = "moe_experts_v2";
  static constexpr auto kInputs =
      join(Names<5>{"x", "topk_idx", "topk_weight", "expert_map", "shared_output"},
           ExpertArguments::kInputs);
  static constexpr auto kOptions = join(ExpertArguments::kOptions, Names<1>{"batch_invariant"});

  auto arguments() {
    return std::tuple_cat(std::tie(x, topk_idx, topk_weight, expert_map, shared_output),
                          weights.arguments(), std::tie(batch_invariant));
  }
};

// Router, routing, routed experts, shared expert and sum. Each step's own op checks its arguments.
struct Block {
  static constexpr const char* kName = "moe_block";
  static constexpr auto kInputs = join(
      join(Names<6>{"x", "gate_weight", "gate_bias", "correction_bias", "expert_map",
                    "shared_gate_weight"},
           ExpertArguments::kInputs),
      Names<10>{"shared_up_gate_proj_weight", "shared_down_proj_weight", "shared_up_gate_proj_bias",
                "shared_down_proj_bias", "shared_up_gate_proj_scale", "shared_down_proj_scale",
                "shared_up_gate_proj_zero_point", "shared_down_proj_zero_point",
                "shared_up_gate_proj_global_scale", "shared_down_proj_global_scale"});
  static constexpr auto kOptions = join(
      join(RouteV2::kOptions, ExpertArguments::kOptions),
      Names<4>{"shared_quant_method", "shared_activation", "shared_options", "batch_invariant"});

  RouterLogits router;
  Route route;
  OptionalTensor expert_map;
  ExpertArguments routed;
  OptionalMatrices shared_gate_weight, shared_up_gate, shared_down;
  ExpertArguments shared;  // but for its matrices
  bool batch_invariant;

  auto arguments() {
    return std::tuple_cat(
        router.arguments(), std::tie(route.correction_bias, expert_map, shared_gate_weight),
        routed.matrices(), routed.optional_tensors(), std::tie(shared_up_gate, shared_down),
        shared.optional_tensors(), route.settings(), std::tie(route.options), routed.settings(),
        shared.settings(), std::tie(batch_invariant));
  }
  Shapes<1> output_shapes() const;
  DTypes<1> output_dtypes() const;
  BlockTask task(const Outputs<1>& outputs) const;
};

}  // namespace moe::ops
