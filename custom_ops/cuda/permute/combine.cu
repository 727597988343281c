#include "cuda/elements.cuh"
#include "cuda/permute/combine.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {
namespace {

constexpr int kWarpsPerBlock = 4;
constexpr int kMostSlotsInFlight = 8;

struct Slot {
  int row;  // negative if there is nothing to read
  int expert;
  float weight;
};

// A slot whose indices are out of range reads nothing, and spoils the token through its weight.
template <bool kSimple>
__device__ __forceinline__ Slot read_slot(const CombineTask& task, unsigned token, int choice) {
  const auto read = [](const Indices& indices, unsigned i) {
    if constexpr (kSimple) {
      return static_cast<const int32_t*>(indices.data)[i];
    } else {
      return indices[i];
    }
  };
  const bool exists = choice < task.top_k;
  choice = exists ? choice : 0;
  const unsigned slot = token * task.top_k + choice;
  const float given = task.weights[slot];
  const float weight = task.rows_are_scaled && goes_on_row(given) ? 1.0f : given;
  const auto row = read(task.row_of_slot, choice * unsigned(task.tokens) + token);
  const auto expert = task.ids.data ? read(task.ids, slot) : 0;
  const bool skipped = !exists | (row < 0) | (expert < 0);
  const bool invalid = (row >= int(task.rows)) | (!kSimple && task.bias && expert >= task.experts);
  return {skipped | invalid ? -1 : int(row), int(expert), skipped ? 0.0f : invalid ? NAN : weight};
}

// A thread's columns of one row, kept as whole registers until they are used.
template <class T, int kCount>
struct Piece {
  using Bits = std::conditional_t<kCount * sizeof(T) == 16, uint4, T>;
  Bits bits = {};

  __device__ void add_to(float* accumulators, float weight) const {
    const auto values = bit_cast<Vector<T, kCount>>(bits);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<T, BFloat16> && kCount > 1) {
        const uint32_t pair = bit_cast<Vector<uint32_t, kCount / 2>>(bits).at[i / 2];
        accumulators[i] += weight * __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
      } else {
        accumulators[i] += weight * float(values.at[i]);
      }
    }
  }
};

// A thread's columns of [rows,H] tensors. Unless kAligned, rows may start anywhere and end inside
// them.
template <class T, int kCount, bool kAligned>
struct Columns {
  int hidden, first;

  __device__ void add(const void* rows, int64_t row_start, float weight,
                      float* accumulators) const {
    const T* from = static_cast<const T*>(rows) + row_start + first;
    using Whole = Piece<T, kCount>;
    if constexpr (kAligned) {
      Whole{*reinterpret_cast<const typename Whole::Bits*>(from)}.add_to(accumulators, weight);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        accumulators[i] += weight * (first + i < hidden ? float(from[i]) : 0.0f);
    }
  }

  __device__ void store(void* rows, int64_t index, const float* accumulators) const {
    T* to = static_cast<T*>(rows) + index * hidden + first;
    Vector<T, kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values.at[i] = T(accumulators[i]);
      if (!kAligned && first + i < hidden) to[i] = values.at[i];
    }
    if constexpr (kAligned) *reinterpret_cast<Vector<T, kCount>*>(to) = values;
  }
};

// A warp takes stretches of one token's columns, with kSlots rows in flight. Its lanes read a slot
// each. kSimple promises aligned rows, int32 indices, no bias, and no more than kSlots slots.
template <class T, int kCount, int kSlots, bool kSimple>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarp, kSimple ? 8 : 5)
    combine_kernel(const __grid_constant__ CombineTask task, unsigned warps_per_token) {
  admit_next_kernel();
  const unsigned warp = uniform(blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarp),
                 token = warp / warps_per_token;
  const int hidden = task.hidden, start = warp % warps_per_token * kWarp * kCount;
  if (token >= task.tokens) return await_inputs();
  if (!task.slots_precede_input) await_inputs();
  const Slot early = read_slot<kSimple>(task, token, lane_index());
  const float addend_weight = task.addend_weights ? task.addend_weights[token] : 1.0f;
  await_inputs();

#pragma unroll 1
  for (int stretch = start; stretch < hidden; stretch += warps_per_token * kWarp * kCount) {
    const Columns<T, kCount, kSimple> columns{hidden, stretch + lane_index() * kCount};
    const bool exists = columns.first < hidden;
    const T* input = static_cast<const T*>(task.input) + (exists ? columns.first : 0);
    float accumulators[kCount] = {}, weight_sum = 0.0f;
    Slot mine = early;
#pragma unroll 1
    for (int first = 0; first < (kSimple ? kSlots : task.top_k); first += kSlots) {
      if (first == kWarp) mine = read_slot<kSimple>(task, token, kWarp + lane_index());
      Piece<T, kCount> pieces[kSlots];
#pragma unroll
      for (int j = 0; j < kSlots; ++j) {
        const int row = __shfl_sync(kAllLanes, mine.row, first + j);
        const auto* from = reinterpret_cast<const typename Piece<T, kCount>::Bits*>(
            input + int64_t{row} * int(task.input_pitch));
        if (row >= 0) pieces[j].bits = __ldcg(from);
      }
#pragma unroll
      for (int j = 0; j < kSlots; ++j) {
        const float weight = __shfl_sync(kAllLanes, mine.weight, first + j);
        weight_sum += weight;
        pieces[j].add_to(accumulators, weight);
      }
#pragma unroll 4
      for (int j = first; !kSimple && task.bias && j < first + kSlots; ++j) {
        const int expert = __shfl_sync(kAllLanes, mine.row < 0 ? -1 : mine.expert, j);
        const float weight = __shfl_sync(kAllLanes, mine.weight, j);
        if (expert >= 0) columns.add(task.bias, int64_t{expert} * hidden, weight, accumulators);
      }
    }
    const float factor =
        task.renormalize ? __fdividef(task.scale, weight_sum + kSumEpsilon) : task.scale;
    for (float& value : accumulators) value *= factor;
    if (exists && task.addend)
      columns.add(task.addend, token * task.addend_pitch, addend_weight, accumulators);
    if (exists) columns.store(task.output, token, accumulators);
  }
}

template <class T, int kCount>
auto kernel_for(const CombineTask& task) {
  const int64_t row_bytes = task.hidden * sizeof(T);
  if constexpr (kCount > 1) {
    if (!task.bias && !task.ids.wide && !task.row_of_slot.wide &&
        is_vector_aligned(task.output, row_bytes) && is_vector_aligned(task.addend, row_bytes)) {
      if (task.top_k <= 2) return combine_kernel<T, kCount, 2, true>;
      if (task.top_k <= 4) return combine_kernel<T, kCount, 4, true>;
      if (task.top_k <= kMostSlotsInFlight)
        return combine_kernel<T, kCount, kMostSlotsInFlight, true>;
    }
  }
  return combine_kernel<T, kCount, kMostSlotsInFlight, false>;
}

template <class T, int kCount>
void launch_combine(const Gpu& gpu, const CombineTask& task) {
  constexpr int kWarpsToFillMultiprocessor = 64, kMostStretches = 4;
  // In a long batch a warp goes on along its row, so that it waits for its indices less often.
  const int64_t stretches = ceil_div(task.hidden, kWarp * kCount);
  const int64_t each = std::clamp<int64_t>(
      task.tokens * stretches / (kWarpsToFillMultiprocessor * gpu.multiprocessors()), 1,
      kMostStretches);
  const int64_t warps_per_token = ceil_div(stretches, each);
  require(task.tokens * warps_per_token <= INT32_MAX, "the output is too large for the combine");
  gpu.launch(kernel_for<T, kCount>(task),
             {ceil_div(task.tokens * warps_per_token, kWarpsPerBlock), kWarpsPerBlock * kWarp},
             task, warps_per_token);
}

}  // namespace

void combine(const Gpu& gpu, const CombineTask& task) {
  check_row_length("H", task.hidden);
  with_float_type(task.dtype, [&](auto element) {
    using T = decltype(element);
    if (!is_vector_aligned(task.input, task.input_pitch * sizeof(T)))
      return launch_combine<T, 1>(gpu, task);
    launch_combine<T, Vector<T>::kSize>(gpu, task);
  });
}

void enqueue(const Gpu& gpu, const ReduceTask& task) { combine(gpu, {task, task.hidden}); }

}  // namespace moe::cuda
