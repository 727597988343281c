#include "cuda/ffn/float8_rows.cuh"
#include "cuda/ffn/plan.cuh"

namespace moe::cuda {
namespace {

// The layout of scratch rows, before they have memory.
class RowsLayout {
 public:
  static RowsLayout of_halves(int64_t rows, int64_t columns) {
    // Rows that start on a cache line, or at least a sector, are quicker to read and write.
    int64_t multiple = kSwizzleBytes / 2;
    while (multiple > kHalvesPerVector &&
           2 * rows * (round_up(columns, multiple) - columns) > kSpareBytes / 2) {
      multiple /= 2;
    }
    return {rows, round_up(columns, multiple), false, 0};
  }

  static RowsLayout of_float8(int64_t rows, int64_t columns, int residuals) {
    return {rows, (ceil_div(columns, kFloat8Block) + residuals) * kFloat8Block / 2, true,
            residuals};
  }

  int64_t bytes() const {
    return data_bytes() + (float8_ ? data_bytes() / kFloat8Block * sizeof(float) : 0);
  }

  Rows at(void* data) const {
    return {data, pitch_,
            float8_ ? reinterpret_cast<float*>(static_cast<char*>(data) + data_bytes()) : nullptr,
            residuals_};
  }
  Rows allocate(Workspace& workspace) const { return at(workspace.allocate(bytes())); }

 private:
  RowsLayout(int64_t rows, int64_t pitch, bool float8, int residuals)
      : rows_(rows), pitch_(pitch), float8_(float8), residuals_(residuals) {}

  int64_t data_bytes() const { return 2 * rows_ * pitch_; }

  int64_t rows_, pitch_;
  bool float8_;
  int residuals_;
};

// A vector of a row that may start anywhere, with zeros past its end.
__device__ uint4 load_vector(const uint16_t* row, int first, int columns) {
  if (is_vector_aligned(row, 2 * columns))
    return first < columns ? __ldcg(reinterpret_cast<const uint4*>(row + first)) : uint4{};
  Vector<uint16_t> values;
#pragma unroll
  for (int i = 0; i < kHalvesPerVector; ++i)
    values.at[i] = first + i < columns ? row[first + i] : 0;
  return bit_cast<uint4>(values);
}

// A conversion runs beside the kernel that writes the schedule, which has waited for the input.
// One block waits for that kernel in turn, so that the FFN has only this one to wait for.
__device__ void start_conversion() {
  admit_next_kernel();
  if (blockIdx.x == gridDim.x - 1) await_inputs();
}

__global__ void __launch_bounds__(RowGrid::kThreads)
    align_kernel(const uint16_t* from, int columns, Rows to, RowGrid grid) {
  start_conversion();
  if (!grid.has_work()) return;
  static_cast<uint4*>(to.data)[grid.token() * grid.vectors + grid.vector()] =
      load_vector(from + grid.token() * columns, grid.vector() * kHalvesPerVector, columns);
}

template <class T>
__global__ void __launch_bounds__(RowGrid::kThreads)
    quantize_kernel(const uint16_t* from, int columns, Rows to, RowGrid grid) {
  start_conversion();
  if (!__any_sync(kAllLanes, grid.has_work())) return;
  const int first = grid.vector() * kVectorBytes, block = first / kFloat8Block;
  const uint16_t* row = from + min(grid.token(), grid.tokens - 1) * columns;
  const uint4 vectors[] = {load_vector(row, first, columns),
                           load_vector(row, first + kHalvesPerVector, columns)};
  // The input is worth a search for the best scales: its errors reach both gate and up.
  const auto piece = Float8Piece::round<T>(vectors, __any_sync(kAllLanes, block >= to.residuals));
  if (grid.has_work()) piece.store(to, grid.token(), block);
}

void convert_input(const Gpu& gpu, DType dtype, const FfnInput& input, int columns,
                   const Rows& to) {
  const RowGrid grid(input.rows, to.pitch / kHalvesPerVector - to.residuals * kLanesPerFloat8Block);
  const auto kernel = !to.scales ? align_kernel : with_half_type(dtype, [](auto element) {
    return quantize_kernel<decltype(element)>;
  });
  gpu.launch(kernel, grid.grid(), static_cast<const uint16_t*>(input.data), columns, to, grid);
}

}  // namespace

FfnPlan::FfnPlan(const Gpu& gpu, Workspace& workspace, const Kernels& kernels,
                 const ExpertWeights& weights, const FfnInput& input, Workload workload,
                 void* output)
    : gpu_(gpu),
      launch_(kernels.ffn),
      dtype_(weights.dtype),
      input_(input),
      problem_{weights.experts, workload, kernels.tile_rows(workload)} {
  const int64_t rows = workload.rows;
  problem_.schedule = static_cast<Schedule*>(
      workspace.allocate(sizeof(Schedule) + problem_.most_row_tiles() * sizeof(RowTile)));
  const int64_t hidden = weights.hidden();
  const auto& float8 = kernels.float8_inputs;
  const auto activated_layout = float8 ? RowsLayout::of_float8(rows, weights.width(), float8->down)
                                       : RowsLayout::of_halves(rows, weights.width());
  const auto result_layout = RowsLayout::of_halves(rows, hidden);
  const Rows activated = activated_layout.allocate(workspace);
  const Rows result = output ? Rows{output, hidden} : result_layout.allocate(workspace);

  Rows tokens{const_cast<void*>(input.data), hidden};
  // A long batch reads each token so often that it pays to have them start on a sector.
  const bool off_sector = (reinterpret_cast<uintptr_t>(input.data) | 2 * hidden) % 32 &&
                          input.source_rows && workload.rows_per_expert >= 128;
  if (float8 || off_sector || !is_vector_aligned(input.data, 2 * hidden)) {
    // A copy that would break the layer's budget borrows the result's memory, at the price of a
    // wait between the two products. Only the fused layer, which gathers, has a budget.
    const auto layout = float8 ? RowsLayout::of_float8(input.rows, hidden, float8->up)
                               : RowsLayout::of_halves(input.rows, hidden);
    const int64_t budget = 2 * rows * (hidden + weights.width()) + kSpareBytes;
    const int64_t spare =
        budget - activated_layout.bytes() - result_layout.bytes() - 2 * rows * sizeof(int);
    problem_.output_overwrites_input =
        input.source_rows && layout.bytes() > spare && layout.bytes() <= result_layout.bytes();
    tokens = problem_.output_overwrites_input ? layout.at(result.data) : layout.allocate(workspace);
  }
  problem_.up = {weights.up_gate, epilogue_of(weights.activation), tokens, input.source_rows,
                 activated};
  problem_.down = {weights.down, Epilogue::kLinear, activated, nullptr, result};
}

void FfnPlan::run() const {
  const Product& up = problem_.up;
  if (up.input.data != input_.data)
    convert_input(gpu_, dtype_, input_, up.weights.inputs, up.input);
  launch_(gpu_, problem_);
}

}  // namespace moe::cuda
