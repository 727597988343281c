// The ops that choose experts and order tokens by them.
#include "core/checks.h"
#include "core/ops.h"
#include "core/options.h"

namespace moe::ops {
namespace {

// Returns [T,k].
Shape check_routing(const Tensor& logits, const OptionalTensor& bias, const char* top_k_name,
                    int64_t top_k) {
  expect_token_rows(logits, "E");
  const int64_t experts = logits.shape.back();
  expect_expert_count(logits.name, experts);
  expect_top_k(top_k_name, top_k, experts);
  expect_row_count(logits.name, product(logits.shape.rows(), top_k));
  if (bias && !agree(bias->shape, {1, experts})) expect_shape(*bias, "[E]", {experts});
  return {logits.shape.rows(), top_k};
}

void check_routing_dtypes(const Tensor& logits, const OptionalTensor& bias) {
  expect_dtype(logits, {DType::kFloat32});
  expect_dtype(bias, {DType::kFloat32});
}

void check_groups(int64_t experts, int64_t groups, int64_t kept, const char* top_k_name,
                  int64_t top_k) {
  require(groups >= 1 && (experts == kUnknown || experts % groups == 0), "n_group must divide the ",
          experts, " experts, but is ", groups);
  require(kept >= 1 && kept <= groups, "topk_group must be 1 to n_group = ", groups, ", but is ",
          kept);
  require(experts == kUnknown || top_k <= experts / groups * kept, top_k_name,
          " must be at most the ", experts / groups * kept,
          " experts that topk_group keeps, but is ", top_k);
}

void check_group_moe(int64_t experts, const OptionalTensor& bias, const char* top_k_name,
                     int64_t top_k) {
  require(experts == kUnknown || experts % top_k == 0, top_k_name, " must divide the ", experts,
          " experts with group_moe, but is ", top_k);
  if (bias) fail(bias->name, " must be None with group_moe, but was given");
}

void check_scale_factor(float factor) {
  require(std::isfinite(factor), "routed_scaling_factor must be finite, but is ", factor);
}

Scoring parse_scoring(const std::string& text) {
  return parse_mode<Scoring>("scoring", text,
                             {{"softmax", Scoring::kSoftmax},
                              {"sigmoid", Scoring::kSigmoid},
                              {"sqrt_softplus", Scoring::kSqrtSoftplus},
                              {"none", Scoring::kNone}});
}

GroupScore parse_group_score(const std::string& text) {
  Options options(text);
  const std::string_view name = options.take("group_score").value_or("top2");
  options.expect_all_taken();
  return parse_mode<GroupScore>("group_score", name,
                                {{"top2", GroupScore::kTop2}, {"max", GroupScore::kMax}});
}

RouteTask route_task(const Tensor& logits, const OptionalTensor& bias, Scoring scoring,
                     const Tensor& ids, const Tensor& weights) {
  RouteTask task;
  task.tokens = logits.shape.rows();
  task.experts = static_cast<int>(logits.shape.back());
  task.top_k = static_cast<int>(ids.shape.back());
  task.scoring = scoring;
  task.logits = logits.as<float>();
  task.bias = data_or_null<float>(bias);
  task.ids = ids;
  task.weights = weights.as<float>();
  return task;
}

// Keeping every group is the same as having none.
void limit_groups(RouteTask& task, int64_t groups, int64_t kept) {
  if (kept == groups) return;
  task.groups = static_cast<int>(groups);
  task.kept_groups = static_cast<int>(kept);
}

// The dtype that the copy quantises to, if it does.
std::optional<DType> quantized_dtype(const std::string& type, bool has_scale) {
  if (has_scale) {
    return parse_mode<DType>("moe_quant_type, with a w4a8_in_scale,", type,
                             {{"w4a8", DType::kInt8}, {"w4afp8", DType::kFloat8}});
  }
  require(type != "w4afp8", "moe_quant_type 'w4afp8' needs w4a8_in_scale, but it is None");
  if (type != "w4a8") parse_weight_format("moe_quant_type", type);
  return std::nullopt;
}

}  // namespace

Shapes<1> RouterLogits::output_shapes() const {
  expect_token_rows(x, "H");
  expect_rank(gate_weight, "[H, E]", 2);
  const int64_t experts = gate_weight.shape[1];
  require(agree(x.shape.back(), gate_weight.shape[0]), x.name,
          " must have shape [T, H] or [B, S, H] to fit gate_weight [H, E] = ", gate_weight.shape,
          ", but has ", x.shape);
  expect_expert_count(gate_weight.name, experts);
  expect_row_count(x.name, x.shape.rows());
  if (gate_bias) expect_shape(*gate_bias, "[E]", {experts});
  if (x.shape.rank() == 2) return {Shape{x.shape[0], experts}};
  return {Shape{x.shape[0], x.shape[1], experts}};
}

DTypes<1> RouterLogits::output_dtypes() const {
  expect_activation_dtype(x);
  expect_float32_or_like(gate_weight, x);
  expect_dtype(gate_bias, {DType::kFloat32});
  return {DType::kFloat32};
}

RouterTask RouterLogits::task(const Outputs<1>& outputs) const {
  Projection gate{gate_weight.shape[0], gate_weight.shape[1], gate_weight.data,
                  data_or_null(gate_bias)};
  gate.layout = layout_in_memory(gate_weight, WeightLayout::kKN, true);
  return {x.shape.rows(), x.dtype, x.data, gate, outputs[0].as<float>(), gate_weight.dtype};
}

Shapes<2> Route::output_shapes() const {
  const Shape slots = check_routing(gating_output, correction_bias, top_k_name, top_k);
  const Scoring mode = parse_scoring(scoring);
  parse_group_score(options);
  check_groups(gating_output.shape.back(), n_group, topk_group, top_k_name, top_k);
  check_scale_factor(routed_scaling_factor);
  if (group_moe) {
    require(mode == Scoring::kSoftmax, "scoring must be 'softmax' with group_moe, but is '",
            scoring, "'");
    require(n_group == 1, "n_group must be 1 with group_moe, but is ", n_group);
    check_group_moe(gating_output.shape.back(), correction_bias, top_k_name, top_k);
  }
  return {slots, slots};
}

DTypes<2> Route::output_dtypes() const {
  check_routing_dtypes(gating_output, correction_bias);
  return {DType::kInt32, DType::kFloat32};
}

RouteTask Route::task(const Outputs<2>& outputs) const {
  const Scoring mode = group_moe ? Scoring::kGroupSoftmax : parse_scoring(scoring);
  RouteTask task = route_task(gating_output, correction_bias, mode, outputs[0], outputs[1]);
  limit_groups(task, n_group, topk_group);
  task.group_score = parse_group_score(options);
  task.renormalize = renormalize;
  task.scale = routed_scaling_factor;
  return task;
}

Shapes<2> TopkSelect::output_shapes() const {
  const Shape slots = check_routing(gating_logits, bias, "moe_topk", moe_topk);
  return {slots, slots};
}

DTypes<2> TopkSelect::output_dtypes() const {
  check_routing_dtypes(gating_logits, bias);
  return {DType::kInt64, DType::kFloat32};
}

RouteTask TopkSelect::task(const Outputs<2>& outputs) const {
  RouteTask task = route_task(gating_logits, bias, Scoring::kSoftmax, outputs[0], outputs[1]);
  task.renormalize = apply_norm_weight;
  return task;
}

Shapes<3> NoauxTc::output_shapes() const {
  const Shape slots = check_routing(scores, std::nullopt, "topk", topk);
  const int64_t experts = scores.shape.back();
  expect_token_rows(scores_with_bias, "E", slots[0], experts);
  check_groups(experts, n_group, topk_group, "topk", topk);
  check_scale_factor(routed_scaling_factor);
  return {Shape{slots[0], experts}, slots, slots};
}

DTypes<3> NoauxTc::output_dtypes() const {
  check_routing_dtypes(scores, scores_with_bias);
  return {DType::kFloat32, DType::kFloat32, DType::kInt64};
}

RouteTask NoauxTc::task(const Outputs<3>& outputs) const {
  RouteTask task = route_task(scores, std::nullopt, Scoring::kNone, outputs[2], outputs[1]);
  limit_groups(task, n_group, topk_group);
  task.choice_scores = scores_with_bias.as<float>();
  task.renormalize = renormalize;
  task.scale = routed_scaling_factor;
  task.dense_weights = outputs[0].as<float>();
  return task;
}

Shapes<6> Dispatch::output_shapes() const {
  expect_token_rows(input, "H");
  check_routing(gating_output, gating_correction_bias, "moe_topk", moe_topk);
  expect_token_rows(gating_output, "E", input.shape.rows(), kUnknown);
  const int64_t tokens = either_known(input.shape.rows(), gating_output.shape.rows());
  const int64_t experts = gating_output.shape.back();
  if (group_moe && !topk_only_mode) {
    check_group_moe(experts, gating_correction_bias, "moe_topk", moe_topk);
  }
  quantized_dtype(moe_quant_type, w4a8_in_scale.has_value());
  if (w4a8_in_scale) expect_shape(*w4a8_in_scale, "[E]", {experts});

  const int64_t rows = product(tokens, moe_topk);
  const Shape slots{tokens, moe_topk};
  return {Shape{rows, input.shape.back()},
          Shape{experts},
          Shape{moe_topk, tokens},
          slots,
          slots,
          Shape{rows}};
}

DTypes<6> Dispatch::output_dtypes() const {
  expect_activation_dtype(input);
  check_routing_dtypes(gating_output, gating_correction_bias);
  expect_dtype(w4a8_in_scale, {DType::kFloat32});
  return {quantized_dtype(moe_quant_type, w4a8_in_scale.has_value()).value_or(input.dtype),
          DType::kInt64,
          DType::kInt32,
          DType::kFloat32,
          DType::kInt32,
          DType::kInt32};
}

DispatchTask Dispatch::task(const Outputs<6>& outputs) const {
  const Scoring scoring = topk_only_mode ? Scoring::kNone
                          : group_moe    ? Scoring::kGroupSoftmax
                                         : Scoring::kSoftmax;
  DispatchTask task;
  task.route = route_task(gating_output, gating_correction_bias, scoring, outputs[4], outputs[3]);
  task.hidden = input.shape.back();
  task.dtype = input.dtype;
  task.permuted_dtype = outputs[0].dtype;
  task.input = input.data;
  task.in_scale = data_or_null<float>(w4a8_in_scale);
  task.permuted = outputs[0].data;
  task.prefix_sums = outputs[1].as<int64_t>();
  task.row_of_slot = outputs[2].as<int32_t>();
  task.expert_of_row = outputs[5].as<int32_t>();
  return task;
}

Shapes<3> AlignBlockSize::output_shapes() const {
  expect_token_rows(topk_ids, "k");
  require(num_experts >= 1 && num_experts <= kMaxExperts, "num_experts must be 1 to ", kMaxExperts,
          ", but is ", num_experts);
  require(block_size >= 1 && block_size <= kMaxRows, "block_size must be 1 to 2^31 - 1, but is ",
          block_size);
  const int64_t top_k = topk_ids.shape.back();
  if (top_k != kUnknown) expect_top_k(topk_ids.name, top_k, kUnknown);
  const int64_t slots = product(topk_ids.shape.rows(), top_k);
  const int64_t capacity = either_known(slots, 0) + num_experts * (block_size - 1);
  expect_row_count("topk_ids, padded to block_size,", capacity);
  if (slots == kUnknown) return {Shape{kUnknown}, Shape{kUnknown}, Shape{1}};
  return {Shape{capacity}, Shape{ceil_div(capacity, block_size)}, Shape{1}};
}

DTypes<3> AlignBlockSize::output_dtypes() const {
  expect_index_dtype(topk_ids);
  return {DType::kInt32, DType::kInt32, DType::kInt32};
}

AlignTask AlignBlockSize::task(const Outputs<3>& outputs) const {
  const int experts = static_cast<int>(num_experts);
  AlignTask task;
  task.choices = {topk_ids.shape.rows(), static_cast<int>(topk_ids.shape.back()), experts, experts,
                  topk_ids};
  task.block_size = static_cast<int>(block_size);
  task.capacity = outputs[0].shape[0];
  task.sorted_slots = outputs[0].as<int32_t>();
  task.block_experts = outputs[1].as<int32_t>();
  task.padded_total = outputs[2].as<int32_t>();
  return task;
}

}  // namespace moe::ops
