#include "cuda/ffn/plan.cuh"

namespace moe::cuda {
namespace {

Rows allocate_rows(Workspace& workspace, int64_t rows, int64_t columns) {
  const int64_t pitch = round_up(columns, kHalvesPerVector);
  return {allocate<uint16_t>(workspace, rows * pitch), pitch};
}

__global__ void __launch_bounds__(RowGrid::kThreads)
    align_rows_kernel(const uint16_t* from, int64_t columns, Rows to, RowGrid grid) {
  await_inputs();
  admit_next_kernel();
  if (!grid.has_work()) return;
  const int64_t first = grid.vector() * kHalvesPerVector;
  Vector<uint16_t> values = {};
#pragma unroll
  for (int i = 0; i < kHalvesPerVector; ++i) {
    if (first + i < columns) values.at[i] = from[grid.token() * columns + first + i];
  }
  static_cast<Vector<uint16_t>*>(to.data)[grid.token() * grid.vectors + grid.vector()] = values;
}

}  // namespace

FfnPlan::FfnPlan(const Gpu& gpu, Workspace& workspace, const Kernels& kernels, const ExpertWeights& weights, int64_t rows, void* output)
    : gpu_(gpu), launch_(kernels.ffn), problem_{weights.experts, rows, kernels.tile_rows(rows, weights.experts)} {
  problem_.schedule = static_cast<Schedule*>(
      workspace.allocate(sizeof(Schedule) + problem_.most_row_tiles() * sizeof(RowTile)));

  const int64_t hidden = weights.hidden();
  const Rows activated = allocate_rows(workspace, rows, weights.width());
  const Rows result = output ? Rows{output, hidden} : allocate_rows(workspace, rows, hidden);
  problem_.up = {weights.up_gate, epilogue_of(weights.activation), {}, nullptr, activated};
  problem_.down = {weights.down, Epilogue::kLinear, activated, nullptr, result};
}

void FfnPlan::set_input(const void* input, int64_t input_rows, const int* source_rows) {
  const int64_t hidden = problem_.up.weights.inputs;
  problem_.up.source_rows = source_rows;
  problem_.up.input = {const_cast<void*>(input), hidden};
  if (is_vector_aligned(input, 2 * hidden)) return;

  // An aligned copy borrows the result's memory, which is at least as large and not yet in use.
  problem_.up.input = problem_.down.output;
  problem_.output_overwrites_input = true;
  const RowGrid grid(input_rows, ceil_div(hidden, kHalvesPerVector));
  gpu_.launch(align_rows_kernel, grid.grid(), static_cast<const uint16_t*>(input), hidden, problem_.up.input, grid);
}

}  // namespace moe::cuda
