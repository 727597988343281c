#include "core/compat_ops.h"

#include "core/checks.h"

namespace moe::ops {
namespace {

Route softmax_route() {
  Route route{};
  route.scoring = "softmax";
  route.n_group = route.topk_group = 1;
  route.routed_scaling_factor = 1;
  route.top_k_name = "moe_topk";
  return route;
}

}  // namespace

FusedExpertMoe::FusedExpertMoe() : Block{} {
  route = softmax_route();
  routed.activation = "swiglu";
}

IncubateFusedMoe::IncubateFusedMoe() : route(softmax_route()) { weights.activation = "swiglu"; }

Shapes<3> IncubateFusedMoe::output_shapes() const {
  expect_token_rows(x, "H");
  const Shapes<2> slots = route.output_shapes();
  expect_token_rows(route.gating_output, "E", x.shape.rows(), weights.check_shapes(x));
  return {slots[0], slots[1], x.shape};
}

DTypes<3> IncubateFusedMoe::output_dtypes() const {
  const DTypes<2> slots = route.output_dtypes();
  weights.check_dtypes(x);
  return {slots[0], slots[1], x.dtype};
}

std::tuple<RouteTask, ExpertsTask> IncubateFusedMoe::task(const Outputs<3>& outputs) const {
  const auto& [ids, slot_weights, output] = outputs;
  return {route.task({ids, slot_weights}),
          Experts{x, ids, slot_weights, weights, {}, {}}.task({output})};
}

IncubateDispatch::IncubateDispatch() : Dispatch{} { moe_quant_type = "none"; }

IncubateFfn::IncubateFfn() : Ffn{} { weights.activation = "swiglu"; }

}  // namespace moe::ops
