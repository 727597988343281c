#include "core/checks.h"
#include "cuda/ffn/kernels.cuh"
#include "cuda/ffn/plan.cuh"
#include "cuda/ffn/quantized_formats.cuh"

namespace moe::cuda {
namespace {

struct Kernel {
  int (*tile_rows)(int64_t, int);
  void (*launch)(const Gpu&, const FfnProblem&);
};

template <class Ffn>
Kernel kernel_of() {
  return {Ffn::tile_rows, Ffn::launch};
}

template <class Format>
Kernel kernel_of(bool hopper) {
  return hopper ? kernel_of<hopper::Ffn<Format>>() : kernel_of<portable::Ffn<Format>>();
}

template <class T>
Kernel choose_kernel(const ExpertWeights& weights, bool hopper) {
  const auto aligned = [&](int element_bytes) {
    return is_vector_aligned(weights.up_gate.weight, weights.hidden() * element_bytes) &&
           is_vector_aligned(weights.down.weight, weights.width() * element_bytes);
  };
  switch (weights.format) {
    case WeightFormat::kInt8:
      return kernel_of<Integer<T, 8>>(hopper);
    case WeightFormat::kInt4:
      return kernel_of<Integer<T, 4>>(hopper);
    case WeightFormat::kFloat8:
      return aligned(1) ? kernel_of<Float8<T>>(hopper) : kernel_of<portable::Ffn<Float8Unaligned<T>>>();
    default:
      return aligned(2) ? kernel_of<Plain<T>>(hopper) : kernel_of<PlainUnaligned<T>>(hopper);
  }
}

// The integer layouts are read only in aligned vectors. Their sizes are always whole vectors, so
// only a view into the middle of a buffer has to be moved.
void align_integer_weights(const Gpu& gpu, Workspace& workspace, const FfnProblem& problem, Projection& p) {
  const auto align = [&](const void*& data, int64_t bytes) {
    if (is_vector_aligned(data, 0)) return;
    void* copy = workspace.allocate(bytes);
    check(cudaMemcpyAsync(copy, data, bytes, cudaMemcpyDeviceToDevice, gpu.stream()));
    data = copy;
  };
  const int64_t columns = problem.experts * p.outputs;
  align(p.weight, columns * p.inputs / (problem.format == WeightFormat::kInt4 ? 2 : 1));
  align(p.scale, columns * ceil_div(p.inputs, p.group_size) * 2);
}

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

bool uses_hopper(const Gpu& gpu) {
  constexpr const char* kVariable = "FASTDEPLOY_MOE_CUDA_PATH";
  const char* forced = std::getenv(kVariable);
  if (!forced || !*forced) return gpu.is_hopper();
  const bool hopper = parse_mode<bool>(kVariable, forced, {{"hopper", true}, {"portable", false}});
  require(!hopper || gpu.is_hopper(), kVariable, " must be 'portable' on this GPU, but is 'hopper'");
  return hopper;
}

const char* path_name(int device) { return uses_hopper(Gpu({device, nullptr})) ? "hopper" : "portable"; }

FfnPlan::FfnPlan(const Gpu& gpu, Workspace& workspace, const ExpertWeights& weights, int64_t rows, void* output)
    : gpu_(gpu), problem_{weights.experts, weights.dtype, weights.format, rows} {
  const Kernel kernel = with_half_type(weights.dtype, [&](auto element) {
    return choose_kernel<decltype(element)>(weights, uses_hopper(gpu));
  });
  launch_ = kernel.launch;
  problem_.tile_rows = kernel.tile_rows(rows, weights.experts);
  problem_.schedule = static_cast<Schedule*>(
      workspace.allocate(sizeof(Schedule) + problem_.most_row_tiles() * sizeof(RowTile)));

  const int64_t hidden = weights.hidden();
  const Rows activated = allocate_rows(workspace, rows, weights.width());
  const Rows result = output ? Rows{output, hidden} : allocate_rows(workspace, rows, hidden);
  const Epilogue activation = weights.activation == Activation::kSwiglu ? Epilogue::kSwiglu : Epilogue::kSwigluOai;
  problem_.up = {weights.up_gate, activation, {}, nullptr, activated};
  problem_.down = {weights.down, Epilogue::kLinear, activated, nullptr, result};
  if (weights.format == WeightFormat::kInt8 || weights.format == WeightFormat::kInt4) {
    align_integer_weights(gpu, workspace, problem_, problem_.up.weights);
    align_integer_weights(gpu, workspace, problem_, problem_.down.weights);
  }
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
