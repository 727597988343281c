// The whole block as one op.
#include "core/checks.h"
#include "core/ops.h"

namespace moe::ops {
namespace {

// Stands for an array between two steps, under the name of the argument that sets its size.
Tensor between_steps(const char* name, Shape shape, DType dtype) {
  return {name, shape, dtype, {}};
}

Route route_of(const Block& block, Shape logits) {
  Route route = block.route;
  route.gating_output = between_steps(block.router.gate_weight.name, logits, DType::kFloat32);
  return route;
}

Experts routed_of(const Block& block, Shape slots) {
  return {block.router.x,
          between_steps(block.route.top_k_name, slots, DType::kInt32),
          between_steps(block.route.top_k_name, slots, DType::kFloat32),
          block.routed,
          block.expert_map,
          {},
          block.batch_invariant};
}

std::optional<SharedExpert> shared_of(const Block& block) {
  if (!block.shared_up_gate && !block.shared_down) {
    require(!block.shared_gate_weight,
            "shared_gate_weight needs a shared expert, but shared is None");
    return std::nullopt;
  }
  require<TypeError>(block.shared_up_gate && block.shared_down,
                     "shared must have both of its matrices, but one is None");
  SharedExpert shared{block.router.x, block.shared};
  shared.weights.up_gate.weight = *block.shared_up_gate;
  shared.weights.down.weight = *block.shared_down;
  return shared;
}

RouterLogits shared_gate_of(const Block& block) {
  return {block.router.x, *block.shared_gate_weight, {}};
}

}  // namespace

Shapes<1> Block::output_shapes() const {
  const Shape logits = router.output_shapes()[0];
  const Shape slots = route_of(*this, logits).output_shapes()[0];
  const Tensor& experts = expert_map ? *expert_map : routed.up_gate.weight;
  if (experts.shape.rank() == (expert_map ? 1 : 3)) {
    require(agree(experts.shape[0], logits.back()), router.gate_weight.name, " must be for the ",
            experts.shape[0], " experts of ", experts.name, ", but is for ", logits.back());
  }
  const Shapes<1> shapes = routed_of(*this, slots).output_shapes();
  if (const auto expert = shared_of(*this)) expert->output_shapes();
  if (shared_gate_weight) expect_shape(*shared_gate_weight, "[H, 1]", {router.x.shape.back(), 1});
  return shapes;
}

DTypes<1> Block::output_dtypes() const {
  router.output_dtypes();
  route_of(*this, {}).output_dtypes();
  if (const auto expert = shared_of(*this)) expert->output_dtypes();
  if (shared_gate_weight) shared_gate_of(*this).output_dtypes();
  return routed_of(*this, {}).output_dtypes();
}

BlockTask Block::task(const Outputs<1>& outputs) const {
  const int64_t tokens = router.x.shape.rows();
  const Experts experts = routed_of(*this, {tokens, route.top_k});
  const auto logits_by = [&](const RouterLogits& op) {
    RouterTask task = op.task({});
    task.batch_invariant = batch_invariant;
    return task;
  };
  BlockTask task{logits_by(router),
                 route_of(*this, {tokens, router.gate_weight.shape[1]})
                     .task({experts.topk_idx, experts.topk_weight}),
                 experts.task(outputs),
                 {},
                 {}};
  if (const auto expert = shared_of(*this)) task.shared = expert->weights.view(router.x);
  if (shared_gate_weight) task.shared_gate = logits_by(shared_gate_of(*this));
  return task;
}

}  // namespace moe::ops
