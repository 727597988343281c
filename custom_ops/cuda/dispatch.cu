// Dispatch: route, sort, then read each token once and write it k times.
#include <cuda_fp8.h>

#include "cuda/elements.cuh"
#include "cuda/sort.cuh"

namespace moe::cuda {
namespace {

struct DispatchSink {
  DispatchTask task;

  __device__ int padded(int count) const { return count; }

  __device__ void place(int slot, int expert, int row) const {
    const int top_k = task.route.top_k;
    task.row_of_slot[slot % top_k * task.route.tokens + slot / top_k] = row;
    task.expert_of_row[row] = expert;
  }

  __device__ void finish(const ExpertRows& rows) const {
    if (!is_last_block()) return;
    for (int expert = threadIdx.x; expert < task.route.experts; expert += kSortThreads) {
      task.prefix_sums[expert] = rows.first[expert] + rows.count[expert];
    }
  }
};

template <class Out>
__device__ Out quantize(float value, float scale) {
  if constexpr (std::is_same_v<Out, int8_t>) {
    const float scaled = kInt8Max * scale * value;
    return scaled != scaled ? 0 : int8_t(roundf(fminf(fmaxf(scaled, -kInt8Max), kInt8Max)));
  } else {
    return Out(kFloat8Max * scale * value);  // the conversion saturates
  }
}

template <class In, class Out, int kCount>
__global__ void __launch_bounds__(RowGrid::kThreads) copy_kernel(DispatchTask task, RowGrid grid) {
  constexpr int kBatch = 8;
  if (!grid.has_work()) return await_inputs();
  const int64_t token = grid.token(), column = grid.vector();
  // The sort admits us after its own wait, so the tokens can be read while it runs.
  const auto values = static_cast<const Vector<In, kCount>*>(task.input)[token * grid.vectors + column];
  admit_next_kernel();
  await_inputs();

  const int top_k = task.route.top_k;
  for (int first = 0; first < top_k; first += kBatch) {
    int rows[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j < top_k) rows[j] = task.row_of_slot[(first + j) * grid.tokens + token];
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j >= top_k) break;
      Vector<Out, kCount> copy;
      if constexpr (std::is_same_v<In, Out>) {
        copy = values;
      } else {
        const float scale = task.in_scale[task.expert_of_row[rows[j]]];
#pragma unroll
        for (int i = 0; i < kCount; ++i) copy.at[i] = quantize<Out>(float(values.at[i]), scale);
      }
      static_cast<Vector<Out, kCount>*>(task.permuted)[rows[j] * grid.vectors + column] = copy;
    }
  }
}

template <class In, class Out>
void copy_tokens(const Gpu& gpu, const DispatchTask& task) {
  constexpr int kWide = Vector<In>::kSize;
  const bool aligned = is_vector_aligned(task.input, task.hidden * sizeof(In));
  const RowGrid grid(task.route.tokens, aligned ? task.hidden / kWide : task.hidden);
  gpu.launch(aligned ? copy_kernel<In, Out, kWide> : copy_kernel<In, Out, 1>, grid.grid(), task, grid);
}

}  // namespace

void run(const DispatchTask& task, Workspace& workspace, Queue queue) {
  const Gpu gpu(queue);
  const RouteTask& route = task.route;
  run(route, workspace, queue);
  const Choices choices{route.tokens, route.top_k, route.experts, route.experts, route.ids};
  sort_by_expert(gpu, workspace, choices, DispatchSink{task});
  with_float_type(task.dtype, [&](auto element) {
    using In = decltype(element);
    using Bits = std::conditional_t<sizeof(In) == 2, uint16_t, uint32_t>;
    if (task.permuted_dtype == DType::kInt8) return copy_tokens<In, int8_t>(gpu, task);
    if (task.permuted_dtype == DType::kFloat8) return copy_tokens<In, __nv_fp8_e4m3>(gpu, task);
    copy_tokens<Bits, Bits>(gpu, task);
  });
}

}  // namespace moe::cuda
