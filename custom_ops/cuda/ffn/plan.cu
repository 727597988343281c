#include "cuda/ffn/fp8_rows.cuh"
#include "cuda/ffn/plan.cuh"

namespace moe::cuda {
namespace {

// The layout of scratch rows, before they have memory.
class RowsLayout {
 public:
  RowsLayout(int64_t count, int64_t columns, bool is_fp8 = false)
      : count_(count), pitch_(round_up(columns, kFloat8Block)), is_fp8_(is_fp8) {
    if (is_fp8) return;
    // Rows that start on a cache line, or at least a sector, are quicker to read and write.
    for (int multiple = kSwizzleBytes; multiple >= kVectorBytes; multiple /= 2) {
      pitch_ = round_up(2 * columns, multiple);
      if (count * (pitch_ - 2 * columns) <= kSpareBytes / 2) break;
    }
  }

  int64_t bytes() const {
    return count_ * (pitch_ + (is_fp8_ ? pitch_ / kFloat8Block * sizeof(float) : 0));
  }
  Rows at(char* data) const {
    return {data, count_, pitch_,
            is_fp8_ ? reinterpret_cast<float*>(data + count_ * pitch_) : nullptr};
  }
  Rows allocate(const Gpu& gpu) const { return at(gpu.allocate<char>(bytes())); }

 private:
  int64_t count_, pitch_;
  bool is_fp8_;
};

// The caller's rows, which may start anywhere.
struct Tokens {
  const uint16_t* data;
  int columns;
  Indices used;
  unsigned rows_per_expert;

  __device__ bool is_used(unsigned row) const {
    return !used.data || row % rows_per_expert < used[row / rows_per_expert];
  }

  __device__ uint4 vector(int64_t row, int first) const {
    const uint16_t* from = data + row * columns + first;
    return is_vector_aligned(data, 2 * columns)
               ? bit_cast<uint4>(
                     load_values<uint16_t, kHalvesPerVector, true>(from, columns - first))
               : bit_cast<uint4>(
                     load_values<uint16_t, kHalvesPerVector, false>(from, columns - first));
  }
};

// A conversion runs beside the kernel that writes the schedule, which has waited for the input.
// One block waits for that kernel in turn, so that the FFN has only this one to wait for.
__device__ void start_conversion() {
  admit_next_kernel();
  if (blockIdx.x == gridDim.x - 1) await_inputs();
}

__global__ void __launch_bounds__(RowGrid::kThreads)
    pad_rows_kernel(Tokens from, Rows to, RowGrid grid) {
  start_conversion();
  if (!grid.has_work() || !from.is_used(grid.token())) return;
  to.row<uint4>(grid.token())[grid.vector()] =
      from.vector(grid.token(), grid.vector() * kHalvesPerVector);
}

// Where rounded tokens go: with `row_of_slot` to the row of each of their slots, else in order.
struct Copies {
  const int* row_of_slot;
  int top_k;
};

template <class T>
__global__ void __launch_bounds__(RowGrid::kThreads)
    round_to_fp8_kernel(Tokens from, Rows to, Copies copies, RowGrid grid) {
  start_conversion();
  const bool has_work = grid.has_work() && from.is_used(grid.token());
  if (!__any_sync(kAllLanes, has_work)) return;
  const int first = has_work ? grid.vector() * kVectorBytes : from.columns;
  const uint4 vectors[] = {from.vector(grid.token(), first),
                           from.vector(grid.token(), first + kHalvesPerVector)};
  const auto pair = [&](int i) { return bit_cast<Vector<Pair<T>>>(vectors[i / 4]).at[i % 4]; };
  Pair<T> largest = __habs2(pair(0));
#pragma unroll
  for (int i = 1; i < 8; ++i) largest = __hmax2(largest, __habs2(pair(i)));
  const auto scale = Fp8Scale::of_lanes<kFloat8Block / kVectorBytes>(__hmax(largest.x, largest.y));
  if (!has_work) return;
  Vector<uint16_t> codes;
#pragma unroll
  for (int i = 0; i < codes.kSize; ++i) codes.at[i] = scale.round(pair(i).x, pair(i).y);
  const auto store = [&](int64_t row) {
    to.row<Vector<uint16_t>>(row)[grid.vector()] = codes;
    if (first % kFloat8Block == 0) to.fp8_scale(row, first / kFloat8Block) = scale.value();
  };
  if (!copies.row_of_slot) return store(grid.token());
  await_inputs();
  for (int choice = 0; choice < copies.top_k; ++choice) {
    const int row = copies.row_of_slot[choice * grid.tokens + grid.token()];
    if (row >= 0 && row < to.count) store(row);
  }
}

}  // namespace

GroupedPlan::GroupedPlan(const Gpu& gpu, const KernelChoice& choice, const Workload& workload,
                         const ExpertWeights& weights, const std::optional<ExpertWeights>& shared,
                         const GroupedRows& given)
    : gpu_(gpu),
      kernel_(choice.grouped),
      dtype_(weights.dtype),
      used_(given.used),
      problem_{workload} {
  const bool fp8 = choice.fp8_activations;
  const int64_t tokens = workload.tokens, rows = workload.rows(), hidden = weights.hidden();
  const RowsLayout activated(rows, weights.width(), fp8), result_layout(rows, hidden);
  const Rows result = given.output ? Rows{static_cast<char*>(given.output), rows, 2 * hidden}
                                   : result_layout.allocate(gpu);

  Rows input{static_cast<char*>(const_cast<void*>(workload.input)), tokens, 2 * hidden};
  // A long batch reads each token so often that it pays to have them start on a sector.
  const bool off_sector = (reinterpret_cast<uintptr_t>(input.data) | input.pitch) % 32 &&
                          given.source_rows && workload.rows_per_expert >= 128;
  // A wide expert reads its rows so often that it pays to put them in order, for TMA. They fit in
  // the memory that its FP8 activations save.
  if (fp8 && given.row_of_slot && !shared && weights.width() >= 2 * hidden) {
    row_of_slot_ = given.row_of_slot;
    input = RowsLayout(rows, hidden, fp8).allocate(gpu);
  } else if (fp8 || off_sector || !is_vector_aligned(input.data, input.pitch)) {
    // A copy that would break the layer's budget borrows the result's memory, at the price of a
    // wait between the two GEMMs. Only the fused layer, which gathers, has a budget.
    const RowsLayout copy(tokens, hidden, fp8);
    const int64_t budget = 2 * rows * (hidden + weights.width()) + kSpareBytes;
    const int64_t spare =
        budget - activated.bytes() - result_layout.bytes() - 3 * rows * sizeof(int);
    problem_.output_overwrites_input =
        given.source_rows && copy.bytes() > spare && copy.bytes() <= result_layout.bytes();
    input = problem_.output_overwrites_input ? copy.at(result.data) : copy.allocate(gpu);
  }

  problem_.routed = {weights, input, activated.allocate(gpu), result};
  problem_.routed.up.source_rows = row_of_slot_ ? nullptr : given.source_rows;
  problem_.routed.down.row_scales = given.row_scales;
  if (shared) {
    problem_.shared = {*shared, input, RowsLayout(tokens, shared->width(), fp8).allocate(gpu),
                       RowsLayout(tokens, hidden).allocate(gpu)};
  }
  problem_.tiling = {kernel_.tile_rows(workload), kernel_.row_step, shared ? int(tokens) : 0};
  const int64_t tiles = problem_.tiling.shared_tiles() + problem_.most_routed_tiles();
  problem_.schedule =
      reinterpret_cast<Schedule*>(gpu.allocate<char>(sizeof(Schedule) + tiles * sizeof(RowTile)));
}

void GroupedPlan::run() const {
  const Gemm& up = problem_.routed.up;
  const Workload& workload = problem_.workload;
  if (up.input.data != workload.input) {
    const Tokens from{static_cast<const uint16_t*>(workload.input), int(up.weights.inputs), used_,
                      unsigned(workload.tokens / problem_.routed.experts)};
    const RowGrid grid(workload.tokens, up.input.pitch / kVectorBytes);
    if (up.input.fp8_scales) {
      const auto kernel = with_half_type(
          dtype_, [](auto element) { return round_to_fp8_kernel<decltype(element)>; });
      gpu_.launch(kernel, grid.grid(), from, up.input, Copies{row_of_slot_, workload.top_k}, grid);
    } else {
      gpu_.launch(pad_rows_kernel, grid.grid(), from, up.input, grid);
    }
  }
  kernel_.launch(gpu_, problem_);
}

}  // namespace moe::cuda
