// The whole block: the router's GEMM, top-k, and the routed and shared experts together.
#include "cuda/ffn/routed_tokens.cuh"
#include "cuda/routing/routing.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {
namespace {

// The shared expert needs no routing, so its weights keep memory busy until the routing is known.
PrefetchRange first_weights_of(const ExpertWeights& shared) {
  constexpr int64_t kBytesWhileRouting = 22 << 20;
  return {shared.up_gate.weight,
          std::min(kBytesWhileRouting, matrix_bytes(shared.format, shared.up_gate))};
}

// A long batch would push the weights out of the L2 before it came to them.
Scouts scouts_for(const Gpu& gpu, const ExpertsTask& task) {
  constexpr int kMostTokens = 256;
  if (gpu.generation() < 9 || task.choices.tokens > kMostTokens) return {};
  const Projection& first = task.weights.up_gate;
  return {task.choices, first.weight, matrix_bytes(task.weights.format, first)};
}

}  // namespace

void enqueue(const Gpu& gpu, const BlockTask& task) {
  const int64_t tokens = task.route.tokens, slots = tokens * task.route.top_k;
  if (tokens == 0) return;
  RoutedTokens experts{task.routed};
  const KernelChoice choice =
      choose_kernels(gpu, experts.weights, workload_of(experts), task.shared);
  if (choice.takes_shared_expert) {
    experts.shared = task.shared;
  } else if (task.shared) {
    void* output = gpu.allocate<uint16_t>(tokens * task.shared->hidden());
    enqueue(gpu, FfnTask{*task.shared,
                         tokens,
                         RowLayout::kOneExpert,
                         {},
                         experts.input,
                         output,
                         -1,
                         experts.batch_invariant});
    experts.addend = output;
  }

  RouteTask route = task.route;
  experts.slot_weights = route.weights = gpu.allocate<float>(2 * slots + tokens);
  experts.choices.ids = route.ids = reinterpret_cast<int32_t*>(route.weights + slots);
  float* shared_gates = task.shared_gate ? route.weights + 2 * slots : nullptr;
  experts.shared_gates = shared_gates;

  const PrefetchRange next = experts.shared ? first_weights_of(*experts.shared) : PrefetchRange{};
  const Scouts scouts = scouts_for(gpu, experts);
  experts.prefetched_bytes = next.bytes + scouts.bytes();
  enqueue_top_k(gpu, route, enqueue_router_gemm(gpu, task.router, task.shared_gate, next),
                shared_gates, scouts);
  enqueue(gpu, choice, experts);
}

}  // namespace moe::cuda
