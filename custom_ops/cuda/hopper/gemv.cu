// Each product is one launch. A cluster takes a few columns, its blocks split the inputs, and the
// first of them adds up their sums in rank order. The second product's inputs run over all of a
// token's slots, which is the combine, and its weights are on their way before the first one ends.
#include <cooperative_groups.h>

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_desc.hpp>

#include "cuda/ffn/activation.cuh"
#include "cuda/ffn/problem.cuh"
#include "cuda/hopper/gemv.cuh"

namespace moe::cuda::hopper {
namespace {

constexpr int kThreads = 256;
constexpr int kLargestCluster = 8;
constexpr int kMostStagedInputs = 8192;

// How a product is shared out. A thread keeps to one vector of every `row_groups`-th row. That is
// a multiple of 8 rows, so if rows are not aligned, all of a thread's are off by the same amount.
struct Split {
  int strips;         // 2 where gate and up columns lie apart
  int strip_vectors;
  int span;           // columns in a strip, less a vector if rows are not aligned
  int units;          // spans across the matrix
  int row_groups;
  int cluster;
  int share;          // inputs of each slot, for each block of the cluster
  int passes;         // that a thread takes over a share
  int steps;          // passes over all slots
  int early;
  int prefetch;

  MOE_INLINE int columns() const { return strips * span; }
};

template <int kStillPending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

template <int kDepth>
struct Shared {
  union {
    uint4 ring[kDepth][kThreads];  // a thread reads only what it copied itself: no barriers
    float partial_sums[kThreads * kHalvesPerVector];
  };
  int experts[kMaxTopK];

  __device__ float* inputs() { return reinterpret_cast<float*>(this + 1); }
  __device__ float* sums_by_rank(const Split& split) { return inputs() + split.steps * split.row_groups; }

  static size_t bytes(const Split& split) {
    return sizeof(Shared) + sizeof(float) * (split.steps * split.row_groups + split.cluster * split.columns());
  }
};

template <class T, int kDepth>
class Gemv {
 public:
  __device__ Gemv(const Projection& weights, const Split& split)
      : weights_(weights), split_(split), rank_(blockIdx.x % split.cluster) {
    extern __shared__ uint4 memory[];
    shared_ = reinterpret_cast<Shared<kDepth>*>(memory);
    first_column = blockIdx.x / split.cluster % split.units * split.span;
    vector_index = blockIdx.x / split.cluster / split.units;
    first_input_ = rank_ * split.share;
    inputs_ = min(split.share, int(weights.inputs) - first_input_);

    vector_ = threadIdx.x % split.strip_vectors;
    strip_ = threadIdx.x / split.strip_vectors % split.strips;
    group_ = threadIdx.x / split.strip_vectors / split.strips;
    const int column = first_column + strip_ * (weights.outputs / 2);
    const T* start = static_cast<const T*>(weights.weight) + column;
    skip_ = reinterpret_cast<uintptr_t>(start + group_ * weights.outputs) % kVectorBytes / sizeof(T);
    const int offset = vector_ * kHalvesPerVector - skip_;
    source_ = column + offset < weights.outputs ? start + offset : nullptr;
    // Blocks may write to the first one's memory only once it is known to be running.
    cooperative_groups::this_cluster().barrier_arrive();
  }

  int first_column;
  int vector_index;  // which slot or token this cluster works for

  __device__ int expert(int slot) const { return shared_->experts[slot]; }

  __device__ void start_loading(const Choices& choices, int first_slot, int slots) {
    if (threadIdx.x < slots) shared_->experts[threadIdx.x] = choices.expert_of(first_slot + threadIdx.x);
    __syncthreads();
#pragma unroll 1
    for (int step = 0; step < kDepth; ++step) load_step(step);
  }

  // Lays input_at(slot, i) out in the order in which threads will want it.
  template <class InputAt>
  __device__ void stage_inputs(InputAt input_at) {
    const int per_slot = split_.passes * split_.row_groups, last_group = split_.row_groups - 1;
#pragma unroll 4
    for (int i = threadIdx.x; i < split_.steps * split_.row_groups; i += kThreads) {
      const int slot = unsigned(i) / per_slot, place = i - slot * per_slot;
      const int row = (place & ~last_group) + first_row(slot, place & last_group);
      shared_->inputs()[i] = row < inputs_ ? input_at(slot, first_input_ + row) : 0.0f;
    }
    __syncthreads();
  }

  // Returns whether this block holds the cluster's sums. `all_requested` is called along the way.
  template <class AllRequested>
  __device__ bool multiply(AllRequested all_requested) {
    float sums[kHalvesPerVector] = {};
    const float* input = shared_->inputs() + group_;
    const auto use_step = [&](int step) {
      const auto values = bit_cast<Vector<T>>(shared_->ring[step % kDepth][threadIdx.x]);
      const float factor = input[step * split_.row_groups];
#pragma unroll
      for (int i = 0; i < kHalvesPerVector; ++i) sums[i] += factor * float(values.at[i]);
    };
    int step = 0;
#pragma unroll 2
    for (; step + kDepth < split_.steps; ++step) {
      wait_for_copies<kDepth - 1>();
      use_step(step);
      load_step(step + kDepth);
    }
    all_requested();
    drain<kDepth>(step, use_step);
    return reduce(sums);
  }

  __device__ float sum(int strip, int column) const {
    const float* sums = shared_->sums_by_rank(split_) + strip * split_.span + column;
    float total = 0.0f;
    for (int rank = 0; rank < split_.cluster; ++rank) total += sums[rank * split_.columns()];
    return total;
  }

 private:
  template <int kPending, class UseStep>
  __device__ __forceinline__ void drain(int step, UseStep use_step) {
    if constexpr (kPending > 0) {
      wait_for_copies<kPending - 4>();
#pragma unroll
      for (int i = step; i < step + 4; ++i) {
        if (i < split_.steps) use_step(i);
      }
      drain<kPending - 4>(step + 4, use_step);
    }
  }

  // A group's rows are those whose index in the whole tensor leaves it as remainder.
  __device__ int first_row(int slot, int group) const {
    return (group - unsigned(expert(slot)) * unsigned(weights_.inputs) - first_input_) & (split_.row_groups - 1);
  }

  __device__ void load_step(int step) {
    if (step < split_.steps) {
      if (passes_left_-- == 0) {
        passes_left_ = split_.passes - 1;
        const int row = first_row(++slot_, group_);
        rows_left_ = source_ && expert(slot_) >= 0 ? inputs_ - row : 0;
        next_ = source_ + (expert(slot_) * weights_.inputs + first_input_ + row) * weights_.outputs;
      }
      // Each weight is read once: it should not push anything else out of the L2.
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                       shared_address(&shared_->ring[step % kDepth][threadIdx.x])),
                   "l"(next_), "r"(rows_left_ > 0 ? kVectorBytes : 0),
                   "l"(cute::TMA::CacheHintSm90::EVICT_FIRST)
                   : "memory");
      next_ += split_.row_groups * weights_.outputs;
      rows_left_ -= split_.row_groups;
    }
    cute::cp_async_fence();
  }

  __device__ bool reduce(const float (&sums)[kHalvesPerVector]) {
    const int columns = split_.columns();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kHalvesPerVector; ++i) {
      const int column = vector_ * kHalvesPerVector + i - skip_;
      if (column < 0 || column >= split_.span) continue;
      shared_->partial_sums[group_ * columns + strip_ * split_.span + column] = sums[i];
    }
    __syncthreads();
    const auto cluster = cooperative_groups::this_cluster();
    cluster.barrier_wait();
    if (threadIdx.x < columns) {
      float total = 0.0f;
#pragma unroll 8
      for (int group = 0; group < split_.row_groups; ++group) {
        total += shared_->partial_sums[group * columns + threadIdx.x];
      }
      cluster.map_shared_rank(shared_->sums_by_rank(split_), 0)[rank_ * columns + threadIdx.x] = total;
    }
    cluster.sync();
    return rank_ == 0;
  }

  const Projection& weights_;
  const Split& split_;
  Shared<kDepth>* shared_;
  int rank_, first_input_, inputs_;
  int vector_, strip_, group_, skip_;
  const T* source_;

  // Where the loading has got to.
  int slot_ = -1, passes_left_ = 0, rows_left_ = 0;
  const T* next_ = nullptr;
};

__device__ float weight_of(const ExpertsTask& task, int slot) {
  return task.slot_weights ? task.slot_weights[slot] : 1.0f;
}

template <class T>
__device__ float bias_of(const Projection& weights, int expert, int column) {
  return weights.bias ? float(static_cast<const T*>(weights.bias)[expert * weights.outputs + column]) : 0.0f;
}

// activated[slot] = weight * act(x W1 + b1): zero for a skipped slot, and NaN for an invalid one.
template <class T, int kDepth>
__global__ void __launch_bounds__(kThreads, 4)
    up_kernel(const __grid_constant__ ExpertsTask task, const __grid_constant__ Split split, float* activated) {
  const Projection& weights = task.weights.up_gate;
  Gemv<T, kDepth> gemv(weights, split);
  const int slot = gemv.vector_index, width = weights.outputs / 2;
  const T* x = static_cast<const T*>(task.input) + slot / task.choices.top_k * weights.inputs;
  await_inputs();
  if (split.early) admit_next_kernel();
  const float weight = weight_of(task, slot);
  gemv.start_loading(task.choices, slot, 1);
  gemv.stage_inputs([&](int, int i) { return float(x[i]); });
  // Any sooner, and the second product's weights would hold up our own.
  if (!gemv.multiply([&] {
    admit_next_kernel();
    if (split.prefetch && threadIdx.x < 32 && gemv.expert(0) >= 0) {
      const int64_t all = int64_t(width) * weights.inputs * 2, parts = split.units * split.cluster;
      const int64_t each = all / parts / 512 * 512, piece = min(each, int64_t(split.prefetch) * 1024 / gridDim.x / 512 * 512) / 32;
      const char* from = static_cast<const char*>(task.weights.down.weight) + gemv.expert(0) * all + blockIdx.x % parts * each + threadIdx.x * piece;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(int(piece)));
    }
  })) return;

  const bool interleaved = split.strips == 1;
  const int column = interleaved ? 2 * threadIdx.x : threadIdx.x;
  const int gate_column = gemv.first_column + column;
  const int feature = interleaved ? gate_column / 2 : gate_column;
  if (column >= split.span || feature >= width) return;
  const int expert = gemv.expert(0);
  float value = expert == Choices::kSkipped ? 0.0f : NAN;
  if (expert >= 0) {
    const float gate = gemv.sum(0, column) + bias_of<T>(weights, expert, gate_column);
    const float up = interleaved ? gemv.sum(0, column + 1) + bias_of<T>(weights, expert, gate_column + 1)
                                 : gemv.sum(1, column) + bias_of<T>(weights, expert, gate_column + width);
    value = weight * (interleaved ? swiglu_oai(gate, up) : swiglu(gate, up));
  }
  activated[slot * width + feature] = value;
}

template <class T, int kDepth>
__global__ void __launch_bounds__(kThreads, 4)
    down_kernel(const __grid_constant__ ExpertsTask task, const __grid_constant__ Split split, const float* activated) {
  const Projection& weights = task.weights.down;
  Gemv<T, kDepth> gemv(weights, split);
  const int token = gemv.vector_index, top_k = task.choices.top_k;
  admit_next_kernel();
  // Everything but `activated` was complete before up_kernel admitted us.
  gemv.start_loading(task.choices, token * top_k, top_k);
  const int column = gemv.first_column + threadIdx.x;
  const bool has_column = threadIdx.x < split.span && column < weights.outputs;
  const int64_t index = token * weights.outputs + column;
  float rest = 0.0f;
  if (has_column) {
    for (int j = 0; weights.bias && j < top_k; ++j) {
      if (gemv.expert(j) < 0) continue;
      rest += weight_of(task, token * top_k + j) * bias_of<T>(weights, gemv.expert(j), column);
    }
    if (task.addend) rest += float(static_cast<const T*>(task.addend)[index]);
  }

  await_inputs();
  gemv.stage_inputs([&](int j, int i) { return activated[(token * top_k + j) * int(weights.inputs) + i]; });
  if (gemv.multiply([] {}) && has_column) static_cast<T*>(task.output)[index] = T(gemv.sum(0, threadIdx.x) + rest);
}

// `slots` share each of the `vectors` outputs.
Split split_product(const Projection& weights, int strips, int row_vectors, int64_t vectors, int slots, int enough) {
  Split split;
  const bool aligned = is_vector_aligned(weights.weight, weights.outputs / strips * 2);
  if (!aligned) row_vectors = std::min(32, 2 * row_vectors);
  split.strips = strips;
  split.strip_vectors = row_vectors / strips;
  split.span = (split.strip_vectors - !aligned) * kHalvesPerVector;
  split.units = ceil_div(weights.outputs / strips, split.span);
  split.row_groups = kThreads / row_vectors;
  for (split.cluster = 1;; split.cluster *= 2) {
    split.share = round_up(ceil_div(weights.inputs, split.cluster), split.row_groups);
    split.passes = split.share / split.row_groups;
    split.steps = slots * split.passes;
    const bool wants_more = vectors * split.units * split.cluster < enough || slots * split.share > kMostStagedInputs;
    if (!wants_more || split.passes == 1 || split.cluster == kLargestCluster) break;
  }
  split.early = knob("GEARLY", 0);
  split.prefetch = knob("GPREFETCH", 0);
  return split;
}

}  // namespace

bool prefers_gemv(const ExpertWeights& weights, int64_t tokens, int top_k) {
  const int64_t longest = std::max(weights.hidden(), top_k * weights.width());
  if (weights.format != WeightFormat::kPlain || longest > kLargestCluster * kMostStagedInputs) return false;
  const int64_t slots = tokens * top_k;
  return knob("GEMV", tokens == 1 || (slots <= 32 && slots * 4 <= weights.experts));
}

void run_as_gemv(const Gpu& gpu, Workspace& workspace, const ExpertsTask& task) {
  const ExpertWeights& weights = task.weights;
  const Choices& choices = task.choices;
  float* activated = allocate<float>(workspace, choices.slots() * weights.width());
  const int strips = weights.activation == Activation::kSwiglu ? 2 : 1;
  const Split up = split_product(weights.up_gate, strips, knob("GUV", 16), choices.slots(), 1, knob("GUB", 180));
  const Split down = split_product(weights.down, 1, knob("GDV", 8), choices.tokens, choices.top_k, knob("GDB", 180));
  with_half_type(weights.dtype, [&](auto element) {
    using T = decltype(element);
    const auto launch = [&](auto kernel, const Split& split, int64_t vectors, size_t bytes) {
      gpu.launch(kernel, {vectors * split.units * split.cluster, kThreads, bytes, split.cluster}, task, split, activated);
    };
    if (knob("GUD", 8) == 8) launch(up_kernel<T, 8>, up, choices.slots(), Shared<8>::bytes(up));
    else launch(up_kernel<T, 16>, up, choices.slots(), Shared<16>::bytes(up));
    if (knob("GDD", 16) == 8) launch(down_kernel<T, 8>, down, choices.tokens, Shared<8>::bytes(down));
    else launch(down_kernel<T, 16>, down, choices.tokens, Shared<16>::bytes(down));
  });
}

}  // namespace moe::cuda::hopper
