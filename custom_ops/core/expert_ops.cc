// The ops that apply experts and combine their outputs.
#include "core/checks.h"
#include "core/ops.h"

namespace moe::ops {

Shapes<1> Ffn::output_shapes() const {
  if (used_in_ep_low_latency) expect_rank(permute_input, "[E, M, H]", 3);
  expect_token_rows(permute_input, "H");
  const Shape& shape = permute_input.shape;
  expect_row_count(permute_input.name, shape.rows());
  const int64_t experts = weights.check_shapes(permute_input);
  expect_shape(tokens_expert_prefix_sum, "[E]", {experts});
  if (used_in_ep_low_latency)
    expect_shape(permute_input, "[E, M, H]", {experts, shape[1], shape[2]});
  return {shape};
}

DTypes<1> Ffn::output_dtypes() const {
  weights.check_dtypes(permute_input);
  expect_index_dtype(tokens_expert_prefix_sum);
  return {permute_input.dtype};
}

FfnTask Ffn::task(const Outputs<1>& outputs) const {
  return {weights.view(permute_input),
          permute_input.shape.rows(),
          used_in_ep_low_latency ? RowLayout::kPadded : RowLayout::kPrefixSums,
          tokens_expert_prefix_sum,
          permute_input.data,
          outputs[0].data,
          estimate_total_token_nums};
}

Shapes<1> SharedExpert::output_shapes() const {
  expect_token_rows(x, "H");
  expect_row_count(x.name, x.shape.rows());
  const int64_t experts = weights.check_shapes(x);
  require(agree(experts, 1), weights.up_gate.weight.name, " must hold one expert, but holds ",
          experts);
  return {x.shape};
}

DTypes<1> SharedExpert::output_dtypes() const {
  weights.check_dtypes(x);
  return {x.dtype};
}

FfnTask SharedExpert::task(const Outputs<1>& outputs) const {
  return {weights.view(x), x.shape.rows(), RowLayout::kOneExpert, {}, x.data, outputs[0].data};
}

Shapes<1> Reduce::output_shapes() const {
  expect_token_rows(ffn_out, "H");
  expect_token_rows(top_k_weight, "k");
  const int64_t tokens = top_k_weight.shape.rows();
  const int64_t top_k = top_k_weight.shape.back();
  const int64_t hidden = ffn_out.shape.back();
  if (top_k != kUnknown) expect_top_k(top_k_weight.name, top_k, kUnknown);
  expect_row_count(ffn_out.name, ffn_out.shape.rows());
  expect_row_count(top_k_weight.name, product(tokens, top_k));
  expect_shape(permute_indices_per_token, "[k, T]", {top_k, tokens});
  expect_token_rows(top_k_indices, "k", tokens, top_k);
  if (down_proj_bias) {
    const int64_t experts = down_proj_bias->shape.rank() > 1 ? down_proj_bias->shape[0] : kUnknown;
    expect_expert_bias(down_proj_bias, "[E, H]", experts, hidden);
    expect_expert_count(down_proj_bias->name, experts);
  }
  return {Shape{tokens, hidden}};
}

DTypes<1> Reduce::output_dtypes() const {
  expect_activation_dtype(ffn_out);
  expect_float32_or_like(top_k_weight, ffn_out);
  expect_index_dtype(permute_indices_per_token);
  expect_index_dtype(top_k_indices);
  expect_dtype(down_proj_bias, {ffn_out.dtype});
  return {ffn_out.dtype};
}

ReduceTask Reduce::task(const Outputs<1>& outputs) const {
  ReduceTask task;
  task.tokens = top_k_weight.shape.rows();
  task.top_k = static_cast<int>(top_k_weight.shape.back());
  task.hidden = ffn_out.shape.back();
  task.rows = ffn_out.shape.rows();
  task.experts = down_proj_bias ? static_cast<int>(down_proj_bias->shape[0]) : 0;
  task.dtype = ffn_out.dtype;
  task.renormalize = norm_topk_prob;
  task.scale = routed_scaling_factor;
  task.input = ffn_out.data;
  task.weights = top_k_weight;
  task.row_of_slot = permute_indices_per_token;
  task.ids = top_k_indices;
  task.bias = data_or_null(down_proj_bias);
  task.output = outputs[0].data;
  return task;
}

Shapes<1> Experts::output_shapes() const {
  expect_token_rows(x, "H");
  int64_t experts = weights.check_shapes(x);
  if (expert_map) {
    expect_rank(*expert_map, "[all experts]", 1);
    experts = expert_map->shape[0];
    expect_expert_count(expert_map->name, experts);
  }
  const int64_t tokens = x.shape.rows();
  expect_token_rows(topk_idx, "k", tokens, kUnknown);
  const int64_t top_k = topk_idx.shape.back();
  if (top_k != kUnknown) expect_top_k(topk_idx.name, top_k, experts);
  expect_row_count(topk_idx.name, product(tokens, top_k));
  expect_token_rows(topk_weight, "k", tokens, top_k);
  if (shared_output) expect_token_rows(*shared_output, "H", tokens, x.shape.back());
  return {x.shape};
}

DTypes<1> Experts::output_dtypes() const {
  weights.check_dtypes(x);
  expect_index_dtype(topk_idx);
  expect_float32_or_like(topk_weight, x);
  expect_dtype(expert_map, {DType::kInt32});
  expect_dtype(shared_output, {x.dtype});
  return {x.dtype};
}

ExpertsTask Experts::task(const Outputs<1>& outputs) const {
  ExpertsTask task;
  task.weights = weights.view(x);
  const int local_experts = task.weights.experts;
  task.choices = {x.shape.rows(),
                  static_cast<int>(topk_idx.shape.back()),
                  expert_map ? static_cast<int>(expert_map->shape[0]) : local_experts,
                  local_experts,
                  topk_idx,
                  data_or_null<int32_t>(expert_map)};
  task.input = x.data;
  task.slot_weights = topk_weight;
  task.addend = data_or_null(shared_output);
  task.batch_invariant = batch_invariant;
  task.output = outputs[0].data;
  return task;
}

}  // namespace moe::ops
