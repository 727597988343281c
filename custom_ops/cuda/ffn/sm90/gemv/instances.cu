// Compiled once for each decoder, which MOE_DECODER names.
#include "cuda/ffn/formats/decoders.cuh"
#include "cuda/ffn/sm90/gemv/kernel.cuh"
#include "cuda/ffn/sm90/gemv/sum.cuh"

namespace moe::cuda::sm90 {
namespace gemv {

template <class Decoder>
Stack stack_of(const ExpertWeights& weights) {
  return {{Loader<Decoder>::map(weights.up_gate, weights.experts),
           Loader<Decoder>::map(weights.down, weights.experts)},
          GemmPair(weights, {}, {}, {}).up,
          weights.down};
}

template <class Decoder>
void launch(const Gpu& gpu, const Plan& plan, const RoutedTokens& task) {
  // Leaves room for the next kernels' blocks to wait beside ours.
  constexpr int kSharedBytes = 214 << 10;
  const int64_t tokens = task.choices.tokens, hidden = task.weights.hidden();
  const int clusters = tokens * plan.clusters_per_token(task.choices.top_k),
            blocks = clusters * plan.cluster;
  const int scratch_bytes = plan.scratch_bytes(hidden);
  const int stages =
      std::min((kSharedBytes - scratch_bytes) / Ring<Decoder>::kBytesPerStage, kMostStages);
  // DRAM is quickest with no more than this on the way to each block.
  constexpr int kBytesInFlight = 64 << 10;
  const int in_flight = kBytesInFlight / (kWarpgroups * Ring<Decoder>::kCodeBytes);
  float* partial_sums = gpu.allocate<float>(clusters * hidden);

  gpu.launch(
      gemv_kernel<Decoder>,
      {blocks, kThreads, size_t(stages * Ring<Decoder>::kBytesPerStage + scratch_bytes),
       plan.cluster},
      {stack_of<Decoder>(task.weights), task.shared ? stack_of<Decoder>(*task.shared) : Stack{},
       task.choices, task.slot_weights, task.shared_gates, task.input, partial_sums, plan,
       Traffic::of(gpu, task), stages, std::min(in_flight, stages)});
  enqueue_sum(gpu, task, partial_sums, clusters / tokens);
}

}  // namespace gemv

template <class Decoder>
GemvKernel gemv_kernel() {
  if constexpr (Decoder::kIsBox) return gemv::launch<Decoder>;
  return nullptr;
}

template GemvKernel gemv_kernel<MOE_DECODER<BFloat16>>();
template GemvKernel gemv_kernel<MOE_DECODER<Float16>>();

}  // namespace moe::cuda::sm90
