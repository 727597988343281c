// The whole block, as a sequence of the other tasks.
#include "cpu/backend.h"

namespace moe::cpu {
namespace {

// Runs `router` and `route`, and points `experts` at their choices.
void route_into(ExpertsTask& experts, RouterTask router, RouteTask route, Workspace& workspace) {
  constexpr int kAlignment = 64 / sizeof(float);
  const int64_t logits = round_up(route.tokens * route.experts, kAlignment),
                slots = round_up(route.tokens * route.top_k, kAlignment);
  route.logits = router.logits =
      static_cast<float*>(workspace.allocate((logits + 2 * slots) * sizeof(float)));
  experts.slot_weights = route.weights = router.logits + logits;
  experts.choices.ids = route.ids = reinterpret_cast<int32_t*>(route.weights + slots);
  run(router, workspace);
  run(route, workspace);
}

// Returns the shared expert's output, [T,H].
const void* run_shared_expert(const BlockTask& task, Workspace& workspace) {
  const ExpertsTask& routed = task.routed;
  const int64_t tokens = routed.choices.tokens;
  void* output = workspace.allocate(tokens * task.shared->hidden() * size_of(task.shared->dtype));
  if (task.shared_gate) {
    // A gate is a router with one expert to choose from.
    ExpertsTask gated{*task.shared, {tokens, 1, 1, 1, {}}, routed.input, {}, nullptr,
                      output,       routed.batch_invariant};
    RouteTask route;
    route.tokens = tokens;
    route.experts = route.top_k = 1;
    route.scoring = Scoring::kSigmoid;
    route_into(gated, *task.shared_gate, route, workspace);
    run(gated, workspace);
  } else {
    run(FfnTask{*task.shared,
                tokens,
                RowLayout::kOneExpert,
                {},
                routed.input,
                output,
                -1,
                routed.batch_invariant},
        workspace);
  }
  return output;
}

}  // namespace

void run(const BlockTask& task, Workspace& workspace) {
  ExpertsTask routed = task.routed;
  if (routed.choices.tokens == 0) return;
  if (task.shared) routed.addend = run_shared_expert(task, workspace);
  route_into(routed, task.router, task.route, workspace);
  run(routed, workspace);
}

}  // namespace moe::cpu
