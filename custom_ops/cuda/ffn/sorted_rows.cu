// The FFN on rows that the caller has ordered by expert.
#include "cuda/ffn/plan.cuh"
#include "cuda/ffn/schedule.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {
namespace {

constexpr uint16_t kNanBits = 0x7fff;  // in both 16-bit types

// The caller's counts, which nothing trusts until all_valid() has seen them.
struct RowCounts {
  RowLayout layout;
  Indices counts;
  int experts;
  int rows;

  explicit RowCounts(const FfnTask& task)
      : layout(task.layout), counts(task.counts), experts(task.weights.experts), rows(task.rows) {}

  __device__ int64_t sum_before(int expert) const { return expert ? counts[expert - 1] : 0; }

  __device__ bool is_valid(int expert) const {
    if (layout == RowLayout::kOneExpert) return true;
    const int64_t count = counts[expert];
    if (layout == RowLayout::kPadded) return count >= 0 && count <= rows / experts;
    return count >= sum_before(expert) && count <= rows;
  }

  // Called by a whole block.
  __device__ bool all_valid() const {
    bool valid = true;
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x)
      valid &= is_valid(expert);
    return __syncthreads_and(valid);
  }

  __device__ RowRange range_of(int expert) const {
    if (layout == RowLayout::kOneExpert) return {0, rows};
    if (layout == RowLayout::kPadded) return {rows / experts * expert, int(counts[expert])};
    return {int(sum_before(expert)), int(counts[expert] - sum_before(expert))};
  }

  // Rows from here on belong to no expert, and are zero.
  __device__ int first_idle_row() const {
    return layout == RowLayout::kPrefixSums ? int(counts[experts - 1]) : rows;
  }
};

// The first block writes the schedule. All of them fill the rows that no tile will.
__global__ void __launch_bounds__(kSortThreads)
    schedule_kernel(RowCounts counts, Schedule* schedule, RowTiling tiling, Rows result) {
  await_inputs();
  admit_next_kernel();
  const bool valid = counts.all_valid();
  if (blockIdx.x == 0) {
    write_schedule(schedule, counts.experts, tiling,
                   [&](int expert) { return valid ? counts.range_of(expert) : RowRange{}; });
  }
  const uint32_t filler = valid ? 0 : kNanBits * 0x10001u;
  const int64_t vectors = result.pitch / kVectorBytes;
  for (int64_t i = (valid ? counts.first_idle_row() : 0) * vectors + blockIdx.x * kSortThreads +
                   threadIdx.x;
       i < counts.rows * vectors; i += gridDim.x * kSortThreads) {
    result.row<uint4>(0)[i] = {filler, filler, filler, filler};
  }
}

// For a result whose rows had to be padded. A block takes a row at a time.
__global__ void unpad_kernel(RowCounts counts, Rows result, uint16_t* output, int64_t hidden) {
  await_inputs();
  admit_next_kernel();
  const bool has_gaps = counts.layout == RowLayout::kPadded && counts.all_valid();
  const int slots = counts.rows / counts.experts;
  for (int64_t row = blockIdx.x; row < counts.rows; row += gridDim.x) {
    if (has_gaps && row % slots >= counts.counts[row / slots]) continue;
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < hidden; i += blockDim.x) {
      output[row * hidden + i] = result.row<uint16_t>(row)[i];
    }
  }
}

// One block. Idle rows get a negative id, and all rows an invalid one if the counts are bad.
__global__ void expert_of_row_kernel(RowCounts counts, int* ids) {
  admit_next_kernel();
  await_inputs();
  const bool valid = counts.all_valid();
  for (int row = (valid ? counts.first_idle_row() : 0) + threadIdx.x; row < counts.rows;
       row += blockDim.x) {
    ids[row] = valid ? -1 : counts.experts;
  }
  for (int expert = threadIdx.x; valid && expert < counts.experts; expert += blockDim.x) {
    const auto [first, count] = counts.range_of(expert);
    for (int row = first; row < first + count; ++row) ids[row] = expert;
  }
}

Workload workload_of(const FfnTask& task) {
  constexpr double kRowsPerExpertInDecoding = 24;  // which is what the padded layout serves
  const bool has_gaps = task.layout == RowLayout::kPadded;
  const double experts = task.weights.experts, most = task.rows / experts;
  const double guess =
      task.expected_rows > 0 ? task.expected_rows / experts : kRowsPerExpertInDecoding;
  return {task.rows, 1,         has_gaps ? std::min(most, guess) : most, task.batch_invariant,
          has_gaps,  task.input};
}

// Each row is a token with a single slot.
RoutedTokens as_tokens(const Gpu& gpu, const FfnTask& task) {
  const int experts = task.weights.experts;
  RoutedTokens tokens{
      {task.weights, {task.rows, 1, experts, experts}, task.input, {}, nullptr, task.output}};
  if (task.layout != RowLayout::kOneExpert) {
    int* ids = gpu.allocate<int>(task.rows);
    gpu.launch(expert_of_row_kernel, {1, kSortThreads}, RowCounts(task), ids);
    tokens.choices.ids = ids;
  }
  return tokens;
}

}  // namespace

void enqueue(const Gpu& gpu, const FfnTask& task) {
  if (task.rows == 0) return;
  const Workload workload = workload_of(task);
  const KernelChoice choice = choose_kernels(gpu, task.weights, workload);
  if (choice.gemv) return choice.gemv(gpu, choice.gemv_plan, as_tokens(gpu, task));

  const RowCounts counts(task);
  const int64_t hidden = task.weights.hidden();
  GroupedRows rows;
  if (workload.has_gaps) rows.used = task.counts;
  if (is_vector_aligned(task.output, 2 * hidden)) rows.output = task.output;
  const GroupedPlan ffn(gpu, choice, workload, task.weights, {}, rows);
  const int64_t fill_blocks = std::min<int64_t>(ceil_div(task.rows, 64), gpu.multiprocessors());
  gpu.launch(schedule_kernel, {fill_blocks, kSortThreads}, counts, ffn.schedule(), ffn.tiling(),
             ffn.result());
  ffn.run();
  if (rows.output) return;
  const Grid grid{std::min<int64_t>(task.rows, 16 * gpu.multiprocessors()), RowGrid::kThreads};
  gpu.launch(unpad_kernel, grid, counts, ffn.result(), static_cast<uint16_t*>(task.output), hidden);
}

}  // namespace moe::cuda
