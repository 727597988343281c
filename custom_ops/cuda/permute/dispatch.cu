// Dispatch: route, find each slot's row, then read each token once and write it k times.
#include <cuda_fp8.h>

#include "cuda/elements.cuh"
#include "cuda/permute/sort.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {
namespace {

template <class In, class Out>
__device__ Out convert(In value, float scale) {
  if constexpr (std::is_same_v<In, Out>) {
    return value;
  } else if constexpr (std::is_same_v<Out, int8_t>) {
    const float scaled = kInt8Max * scale * float(value);
    return scaled != scaled ? 0 : int8_t(roundf(fminf(fmaxf(scaled, -kInt8Max), kInt8Max)));
  } else {
    return Out(kFloat8Max * scale * float(value));  // the conversion saturates
  }
}

template <class V>
__device__ void store_streaming(V* to, V values) {
  if constexpr (sizeof(V) == kVectorBytes) {
    __stcs(reinterpret_cast<uint4*>(to), bit_cast<uint4>(values));
  } else {
    *to = values;
  }
}

// One thread's vector of one token, on its way to k rows.
template <class In, class Out, int kCount>
class TokenPiece {
 public:
  __device__ TokenPiece(const DispatchTask& task, int64_t token, int vector)
      : task_(task), token_(token), vectors_(task.hidden / kCount), vector_(vector) {
    if (vector < vectors_)
      values_ = static_cast<const Vector<In, kCount>*>(task.input)[token * vectors_ + vector];
  }

  template <class RowOf>
  __device__ void write(RowOf row_of_choice) const {
    constexpr int kBatch = 8;
    const int top_k = task_.route.top_k;
    auto* column = static_cast<Vector<Out, kCount>*>(task_.permuted) + vector_;
#pragma unroll 1
    for (int first = 0; first < top_k && vector_ < vectors_; first += kBatch) {
      unsigned rows[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) rows[j] = row_of_choice(min(first + j, top_k - 1));
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (first + j < top_k)
          store_streaming(&column[uint64_t{rows[j]} * vectors_], copy_for(first + j));
      }
    }
  }

 private:
  __device__ Vector<Out, kCount> copy_for(int choice) const {
    if constexpr (std::is_same_v<In, Out>) {
      return values_;
    } else {
      const float scale = task_.in_scale[task_.route.ids[token_ * task_.route.top_k + choice]];
      Vector<Out, kCount> copy;
#pragma unroll
      for (int i = 0; i < kCount; ++i) copy.at[i] = convert<In, Out>(values_.at[i], scale);
      return copy;
    }
  }

  const DispatchTask& task_;
  int64_t token_;
  unsigned vectors_, vector_;
  Vector<In, kCount> values_;
};

__global__ void __launch_bounds__(kSortThreads, 2)
    sort_kernel(DispatchTask task, Choices choices, Chunks chunks) {
  BlockSort sort(choices, chunks, blockIdx.x);
  await_inputs();
  admit_next_kernel();
  sort.count_and_scan();
  sort.place([&](const BlockSort::Placed& slot) {
    task.row_of_slot[slot.choice * choices.tokens + slot.token] = slot.row;
    task.expert_of_row[slot.row] = slot.expert;
  });
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < choices.all_experts;
       expert += kSortThreads) {
    task.prefix_sums[expert] = sort.first_row(expert) + sort.count(expert);
  }
}

template <class In, class Out, int kCount>
__global__ void __launch_bounds__(RowGrid::kThreads)
    copy_kernel(const __grid_constant__ DispatchTask task, RowGrid grid) {
  admit_next_kernel();
  if (!grid.has_work()) return await_inputs();
  const int64_t token = grid.token();
  // The sort admits us after its own wait, so the tokens can be read while it runs.
  const TokenPiece<In, Out, kCount> piece(task, token, grid.vector());
  await_inputs();
  piece.write([&](int choice) { return task.row_of_slot[choice * grid.tokens + token]; });
}

// A short batch needs no sort: a slot's row is the number of slots that come before it, and a warp
// can count those in a few instructions.
constexpr int kCountingThreads = 256;
constexpr int kCountingWarps = kCountingThreads / kWarp;
constexpr int kIdsPerLane = 16;
constexpr int kMostSlotsToCount = kIdsPerLane * kWarp;

class SlotCounter {
 public:
  __device__ explicit SlotCounter(const RouteTask& route) {
    const int slots = route.tokens * route.top_k;
#pragma unroll
    for (int i = 0; i < kIdsPerLane; ++i) {
      const int slot = i * kWarp + lane_index();
      keys_[i] =
          key_of(slot < slots ? static_cast<const int*>(route.ids.data)[slot] : kMaxExperts, slot);
    }
  }

  __device__ int slots_before(int expert, int slot) const {
    int count = 0;
    for (const int key : keys_) count += key < key_of(expert, slot);
    return __reduce_add_sync(kAllLanes, count);
  }

 private:
  static __device__ int key_of(int expert, int slot) { return expert * kMostSlotsToCount + slot; }

  int keys_[kIdsPerLane];
};

// Blocks take `pieces` of each token, and those that are left over take the prefix sums.
template <class In, class Out, int kCount>
__global__ void __launch_bounds__(kCountingThreads, 4)
    count_and_copy_kernel(const __grid_constant__ DispatchTask task, int pieces) {
  __shared__ int rows[kMaxTopK];
  const RouteTask& route = task.route;
  const int token = blockIdx.x / pieces, part = blockIdx.x % pieces, warp = threadIdx.x / kWarp;
  admit_next_kernel();
  await_inputs();
  if (token >= route.tokens) {
    const int expert = (blockIdx.x - route.tokens * pieces) * kCountingWarps + warp;
    const int sum = SlotCounter(route).slots_before(expert + 1, 0);
    if (expert < route.experts && lane_index() == 0) task.prefix_sums[expert] = sum;
    return;
  }

  const TokenPiece<In, Out, kCount> piece(task, token, part * kCountingThreads + threadIdx.x);
  const SlotCounter counter(route);
#pragma unroll 1
  for (int choice = warp; choice < route.top_k; choice += kCountingWarps) {
    const int slot = token * route.top_k + choice,
              expert = static_cast<const int*>(route.ids.data)[slot];
    const int row = counter.slots_before(expert, slot);
    if (lane_index() != 0) continue;
    rows[choice] = row;
    if (part != 0) continue;
    task.row_of_slot[choice * route.tokens + token] = row;
    task.expert_of_row[row] = expert;
  }
  __syncthreads();
  piece.write([&](int choice) { return rows[choice]; });
}

template <class In, class Out, int kCount>
void sort_and_copy(const Gpu& gpu, const DispatchTask& task) {
  const RouteTask& route = task.route;
  const Choices choices{route.tokens, route.top_k, route.experts, route.experts, route.ids};
  if (choices.slots() <= kMostSlotsToCount) {
    const int pieces = ceil_div(task.hidden / kCount, kCountingThreads);
    const Grid grid{route.tokens * pieces + ceil_div(route.experts, kCountingWarps),
                    kCountingThreads};
    return gpu.launch(count_and_copy_kernel<In, Out, kCount>, grid, task, pieces);
  }
  const Chunks chunks = Chunks::cut(gpu, choices);
  gpu.launch(sort_kernel, {chunks.count, kSortThreads, BlockSort::shared_bytes(route.experts)},
             task, choices, chunks);
  const RowGrid rows(route.tokens, task.hidden / kCount);
  gpu.launch(copy_kernel<In, Out, kCount>, rows.grid(), task, rows);
}

template <class In, class Out>
void sort_and_copy(const Gpu& gpu, const DispatchTask& task) {
  if (!is_vector_aligned(task.input, task.hidden * sizeof(In)))
    return sort_and_copy<In, Out, 1>(gpu, task);
  sort_and_copy<In, Out, Vector<In>::kSize>(gpu, task);
}

}  // namespace

void enqueue(const Gpu& gpu, const DispatchTask& task) {
  check_row_length("H", task.hidden);
  enqueue(gpu, task.route);
  with_float_type(task.dtype, [&](auto element) {
    using In = decltype(element);
    using Bits = std::conditional_t<sizeof(In) == 2, uint16_t, uint32_t>;
    if (task.permuted_dtype == DType::kInt8) return sort_and_copy<In, int8_t>(gpu, task);
    if (task.permuted_dtype == DType::kFloat8) return sort_and_copy<In, __nv_fp8_e4m3>(gpu, task);
    sort_and_copy<Bits, Bits>(gpu, task);
  });
}

}  // namespace moe::cuda
