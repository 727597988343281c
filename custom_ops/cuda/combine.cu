#include "cuda/combine.cuh"
#include "cuda/elements.cuh"

namespace moe::cuda {
namespace {

struct Slot {
  int row = -1;
  int expert = 0;
  float weight = 0.0f;
};

// A slot whose indices are out of range reads nothing, and spoils the token through its weight.
__device__ Slot read_slot(const CombineTask& task, int64_t token, int j) {
  const int64_t row = task.row_of_slot[j * task.tokens + token];
  const int64_t expert = task.ids.data ? task.ids[token * task.top_k + j] : 0;
  const float weight = task.weights[token * task.top_k + j];
  if (row < 0 || expert < 0) return {};
  if (row >= task.rows || (task.bias && expert >= task.experts)) return {-1, 0, NAN};
  return {int(row), int(expert), weight};
}

// Rows of the output and its like may start anywhere, and end inside a vector.
template <class T, int kCount>
struct RowPiece {
  int64_t hidden, column;

  __device__ bool is_whole(const T* row) const {
    return kCount > 1 && is_vector_aligned(row, hidden * sizeof(T));
  }

  __device__ void add(const void* rows, int64_t index, float weight, float* sums) const {
    const T* row = static_cast<const T*>(rows) + index * hidden;
    Vector<T, kCount> values = {};
    if (is_whole(row)) {
      values = *reinterpret_cast<const Vector<T, kCount>*>(row + column);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (column + i < hidden) values.at[i] = row[column + i];
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += weight * float(values.at[i]);
  }

  __device__ void store(void* rows, int64_t index, const float* sums) const {
    T* row = static_cast<T*>(rows) + index * hidden;
    Vector<T, kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values.at[i] = T(sums[i]);
    if (is_whole(row)) {
      *reinterpret_cast<Vector<T, kCount>*>(row + column) = values;
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (column + i < hidden) row[column + i] = values.at[i];
      }
    }
  }
};

// kBatch rows are in flight at once.
template <class T, int kCount, int kBatch>
__global__ void __launch_bounds__(RowGrid::kThreads, 8) combine_kernel(CombineTask task, RowGrid grid) {
  extern __shared__ Slot block_slots[];
  admit_next_kernel();
  if (!task.slots_precede_input) await_inputs();
  const int64_t token = grid.token();
  const int padded_top_k = round_up(task.top_k, kBatch);
  Slot* slots = block_slots + threadIdx.y * padded_top_k;
  for (int j = threadIdx.x; j < padded_top_k; j += blockDim.x) {
    slots[j] = token < task.tokens && j < task.top_k ? read_slot(task, token, j) : Slot{};
  }
  __syncthreads();
  await_inputs();
  if (!grid.has_work()) return;

  const RowPiece<T, kCount> piece{task.hidden, grid.vector() * kCount};
  const T* input = static_cast<const T*>(task.input) + piece.column;
  float sums[kCount] = {}, weight_sum = 0.0f;
  for (int first = 0; first < task.top_k; first += kBatch) {
    Vector<T, kCount> values[kBatch] = {};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int row = slots[first + j].row;
      if (row < 0) continue;
      values[j] = *reinterpret_cast<const Vector<T, kCount>*>(input + row * task.input_pitch);
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const float weight = slots[first + j].weight;
      weight_sum += weight;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] += weight * float(values[j].at[i]);
    }
  }
  if (task.bias) {
    for (int j = 0; j < task.top_k; ++j) {
      if (slots[j].row >= 0) piece.add(task.bias, slots[j].expert, slots[j].weight, sums);
    }
  }

  const float normalizer = task.renormalize ? 1.0f / (weight_sum + kSumEpsilon) : 1.0f;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = sums[i] * normalizer * task.scale;
  if (task.addend) piece.add(task.addend, token, 1.0f, sums);
  piece.store(task.output, token, sums);
}

template <class T, int kCount, int kBatch>
void launch_combine(const Gpu& gpu, const CombineTask& task) {
  const RowGrid rows(task.tokens, ceil_div(task.hidden, kCount));
  Grid grid = rows.grid();
  grid.shared_bytes = grid.threads.y * round_up(task.top_k, kBatch) * sizeof(Slot);
  gpu.launch(combine_kernel<T, kCount, kBatch>, grid, task, rows);
}

}  // namespace

void combine(const Gpu& gpu, const CombineTask& task) {
  with_float_type(task.dtype, [&](auto element) {
    using T = decltype(element);
    if (!is_vector_aligned(task.input, task.input_pitch * sizeof(T))) {
      return launch_combine<T, 1, 8>(gpu, task);
    }
    // Fewer registers keep more blocks resident, which a small k needs to fill the memory bus.
    if (task.top_k <= 2) return launch_combine<T, Vector<T>::kSize, 2>(gpu, task);
    launch_combine<T, Vector<T>::kSize, 8>(gpu, task);
  });
}

void run(const ReduceTask& task, Workspace&, Queue queue) {
  combine(Gpu(queue), {task, task.hidden, nullptr, false});
}

}  // namespace moe::cuda
