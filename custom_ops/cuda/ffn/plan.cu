#include "cuda/ffn/float8_rows.cuh"
#include "cuda/ffn/plan.cuh"

namespace moe::cuda {
namespace {

// Scratch memory may exceed the 2*R*(H+I) bytes of the two results by 16 MiB. This leaves some for
// the sort's histograms and the schedule.
constexpr int64_t kSpareBytes = 12 << 20;
// The input is worth a search for the best FP8 scales: its errors reach both gate and up.
constexpr int kInputScaleCandidates = 6;

// The layout of scratch rows, before they have memory.
class RowsLayout {
 public:
  RowsLayout(int64_t rows, int64_t columns, bool float8) : rows_(rows), float8_(float8) {
    // Rows that start on a cache line, or at least a sector, are quicker to read and write.
    int64_t multiple = kSwizzleBytes / 2;
    while (multiple > kHalvesPerVector &&
           2 * rows * (round_up(columns, multiple) - columns) > kSpareBytes / 2) {
      multiple /= 2;
    }
    pitch_ = float8 ? round_up(columns, kFloat8Block) / 2 : round_up(columns, multiple);
  }

  int64_t bytes() const {
    return data_bytes() + (float8_ ? data_bytes() / kFloat8Block * sizeof(float) : 0);
  }

  Rows at(void* data) const {
    return {data, pitch_,
            float8_ ? reinterpret_cast<float*>(static_cast<char*>(data) + data_bytes()) : nullptr};
  }
  Rows allocate(Workspace& workspace) const { return at(workspace.allocate(bytes())); }

 private:
  int64_t data_bytes() const { return 2 * rows_ * pitch_; }

  int64_t rows_, pitch_;
  bool float8_;
};

// A vector of a row that may start anywhere, with zeros past its end.
__device__ uint4 load_vector(const uint16_t* row, int first, int columns) {
  if (is_vector_aligned(row, 2 * columns))
    return first < columns ? *reinterpret_cast<const uint4*>(row + first) : uint4{};
  Vector<uint16_t> values;
#pragma unroll
  for (int i = 0; i < kHalvesPerVector; ++i)
    values.at[i] = first + i < columns ? row[first + i] : 0;
  return bit_cast<uint4>(values);
}

__global__ void __launch_bounds__(RowGrid::kThreads)
    align_kernel(const uint16_t* from, int columns, Rows to, RowGrid grid) {
  await_inputs();
  admit_next_kernel();
  if (!grid.has_work()) return;
  static_cast<uint4*>(to.data)[grid.token() * grid.vectors + grid.vector()] =
      load_vector(from + grid.token() * columns, grid.vector() * kHalvesPerVector, columns);
}

template <class T>
__global__ void __launch_bounds__(RowGrid::kThreads)
    quantize_kernel(const uint16_t* from, int columns, Rows to, RowGrid grid) {
  await_inputs();
  admit_next_kernel();
  const int first = grid.vector() * kVectorBytes;
  const uint16_t* row = from + min(grid.token(), grid.tokens - 1) * columns;
  const uint4 vectors[] = {load_vector(row, first, columns),
                           load_vector(row, first + kHalvesPerVector, columns)};
  store_as_float8<T, kInputScaleCandidates>(vectors, to, grid.token(), first / kFloat8Block,
                                            grid.has_work());
}

void convert_input(const Gpu& gpu, const ExpertWeights& weights, const FfnInput& input,
                   const Rows& to) {
  const RowGrid grid(input.rows, to.pitch / kHalvesPerVector);
  const auto kernel = !to.scales ? align_kernel : with_half_type(weights.dtype, [](auto element) {
    return quantize_kernel<decltype(element)>;
  });
  gpu.launch(kernel, grid.grid(), static_cast<const uint16_t*>(input.data), int(weights.hidden()),
             to, grid);
}

}  // namespace

FfnPlan::FfnPlan(const Gpu& gpu, Workspace& workspace, const Kernels& kernels,
                 const ExpertWeights& weights, const FfnInput& input, Workload workload,
                 void* output)
    : gpu_(gpu),
      launch_(kernels.ffn),
      problem_{weights.experts, workload, kernels.tile_rows(workload)} {
  const int64_t rows = workload.rows;
  problem_.schedule = static_cast<Schedule*>(
      workspace.allocate(sizeof(Schedule) + problem_.most_row_tiles() * sizeof(RowTile)));
  const int64_t hidden = weights.hidden();
  const bool float8 = kernels.float8_inputs;
  const RowsLayout activated_layout(rows, weights.width(), float8),
      result_layout(rows, hidden, false);
  const Rows activated = activated_layout.allocate(workspace);
  const Rows result = output ? Rows{output, hidden} : result_layout.allocate(workspace);

  Rows tokens{const_cast<void*>(input.data), hidden};
  // A long batch reads each token so often that it pays to have them start on a sector.
  const bool off_sector = (reinterpret_cast<uintptr_t>(input.data) | 2 * hidden) % 32 &&
                          input.source_rows && workload.rows_per_expert >= 128;
  if (float8 || off_sector || !is_vector_aligned(input.data, 2 * hidden)) {
    // A copy that would break the layer's budget borrows the result's memory, at the price of a
    // wait between the two products. Only the fused layer, which gathers, has a budget.
    const RowsLayout layout(input.rows, hidden, float8);
    const int64_t budget = 2 * rows * (hidden + weights.width()) + kSpareBytes;
    const int64_t spare =
        budget - activated_layout.bytes() - result_layout.bytes() - 2 * rows * sizeof(int);
    problem_.output_overwrites_input =
        input.source_rows && layout.bytes() > spare && layout.bytes() <= result_layout.bytes();
    tokens = problem_.output_overwrites_input ? layout.at(result.data) : layout.allocate(workspace);
    convert_input(gpu, weights, input, tokens);
  }
  problem_.up = {weights.up_gate, epilogue_of(weights.activation), tokens, input.source_rows,
                 activated};
  problem_.down = {weights.down, Epilogue::kLinear, activated, nullptr, result};
}

}  // namespace moe::cuda
