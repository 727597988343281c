#include "cuda/hopper/gemv_plan.cuh"

namespace moe::cuda::hopper::gemv {
namespace {

constexpr int kMostUnits = kThreads / kStripColumns;
constexpr int kLargestCluster = 8;
// Leaves room for the next kernel's blocks to wait beside ours.
constexpr int kSharedBytes = 222 << 10;
constexpr int kMostOtherBytes = 64 << 10;

constexpr int kSumColumns = 16;
constexpr int kSumGroups = 16;
constexpr int kSumLoads = 9;

// A thread adds every 16th of a column's partial sums. The first 16 then add those, in order.
template <class T>
__global__ void __launch_bounds__(kSumColumns* kSumGroups)
    sum_kernel(const __grid_constant__ ExpertsTask task, const float* partial_sums, int parts) {
  __shared__ float sums[kSumGroups][kSumColumns];
  const int hidden = task.weights.down.outputs, top_k = task.choices.top_k;
  const int blocks_per_token = ceil_div(hidden, kSumColumns), token = blockIdx.x / blocks_per_token;
  const int column = blockIdx.x % blocks_per_token * kSumColumns + threadIdx.x, group = threadIdx.y;
  const bool exists = column < hidden;
  admit_next_kernel();

  // All of this was complete before the products admitted us.
  float sum = 0.0f;
  const T* bias = static_cast<const T*>(task.weights.down.bias);
  for (int slot = token * top_k + group; exists && slot < (token + 1) * top_k; slot += kSumGroups) {
    const int expert = task.choices.expert_of(slot);
    if (expert == Choices::kInvalid) sum = NAN;
    if (expert >= 0 && bias) sum += task.slot_weights[slot] * float(bias[expert * hidden + column]);
  }
  if (exists && group == 0 && task.addend)
    sum += float(static_cast<const T*>(task.addend)[token * hidden + column]);
  const float* from = partial_sums + (token * parts + group) * hidden + column;
  const int parts_left = exists ? parts - group : 0;

  await_inputs();
  float loaded[kSumLoads];
#pragma unroll
  for (int i = 0; i < kSumLoads; ++i)
    loaded[i] = i * kSumGroups < parts_left ? from[i * kSumGroups * hidden] : 0.0f;
  for (const float part : loaded) sum += part;
  sums[group][threadIdx.x] = sum;
  __syncthreads();
  if (group > 0 || !exists) return;
#pragma unroll
  for (int other = 1; other < kSumGroups; ++other) sum += sums[other][threadIdx.x];
  static_cast<T*>(task.output)[token * hidden + column] = T(sum);
}

// This path reads an expert again for each slot that chose it. The tiled one starts later, and
// cannot be over sooner than one multiprocessor gets through a panel of each matrix.
bool beats_tiles(const ExpertWeights& weights, int64_t tokens, int top_k) {
  constexpr double kStartMicroseconds = 6, kWeightsPerMicrosecond = 1.55e6,
                   kOneBlocksShare = 1.0 / 48;
  const double hidden = weights.hidden(), width = weights.width(), experts = weights.experts;
  const double expert_time = 3 * hidden * width / kWeightsPerMicrosecond;
  const double experts_hit = experts * (1 - std::pow(1 - std::min(1.0, top_k / experts), tokens));
  const double panel_time =
      kPanelColumns * (hidden + width) / (kWeightsPerMicrosecond * kOneBlocksShare);
  return tokens == 1 || 1.03 * tokens * top_k * expert_time <
                            kStartMicroseconds + std::max(experts_hit * expert_time, panel_time);
}

}  // namespace

std::optional<Plan> plan(const Gpu& gpu, const Kernels& kernels, const ExpertWeights& weights,
                         int64_t tokens, int top_k) {
  const int blocks = std::min(gpu.multiprocessors(), kSumLoads * kSumGroups);
  if (!kernels.gemv || tokens > blocks || 2 * weights.hidden() > kMostOtherBytes) return {};
  if (!beats_tiles(weights, tokens, top_k)) return {};

  // Equal shares matter more than using every multiprocessor: half of them fill the bus, unless
  // they have weights to expand.
  const int64_t units = top_k * ceil_div(weights.width(), kStripColumns);
  const int64_t alone = ceil_div(units, blocks / tokens);
  if (alone > kMostUnits) return {};
  const bool expands = weights.format != WeightFormat::kDense;
  const int64_t paired = ceil_div(units, std::max<int64_t>(blocks / tokens / 2, 1));
  const bool pairs_up =
      expands && alone > 1 && 2 * tokens <= blocks && paired < 2 * alone && paired <= kMostUnits;
  const int units_each = pairs_up ? paired : alone;
  Plan plan{pairs_up ? 2 : 1, units_each, int(ceil_div(units, units_each))};
  const int enough_blocks = expands ? 96 : 60;
  const int clusters = tokens * plan.clusters_per_token;
  while (plan.cluster < kLargestCluster && clusters * plan.cluster < enough_blocks &&
         clusters * (plan.cluster + 1) <= blocks &&
         plan.cluster * kTeams * kBlockDepth < weights.hidden()) {
    ++plan.cluster;
  }
  plan.other_bytes = plan.units_each * (plan.cluster * kTeams * kPanelColumns * sizeof(float) +
                                        2 * kStripColumns) +
                     2 * round_up(weights.hidden(), kBlockDepth);
  plan.bytes_for_stages = kSharedBytes - plan.other_bytes;
  if (plan.other_bytes > kMostOtherBytes) return {};
  return plan;
}

void run(const Gpu& gpu, Workspace& workspace, const Kernels& kernels, const Plan& plan,
         const ExpertsTask& task) {
  const int64_t tokens = task.choices.tokens, hidden = task.weights.hidden();
  float* partial_sums = allocate<float>(workspace, tokens * plan.clusters_per_token * hidden);
  kernels.gemv(gpu, task, plan, partial_sums);
  with_half_type(task.weights.dtype, [&](auto element) {
    gpu.launch(sum_kernel<decltype(element)>,
               {tokens * ceil_div(hidden, kSumColumns), dim3(kSumColumns, kSumGroups)}, task,
               partial_sums, plan.clusters_per_token);
  });
}

}  // namespace moe::cuda::hopper::gemv
