// The layer for a handful of slots, as GEMVs: no sort and no tiles.
//
// A unit is 64 of one slot's I features: a panel of the first matrix and a k-block of the second.
// Units do not depend on each other, so each block streams its part of both matrices without a
// break. A cluster takes a few units of one slot. Its warpgroups split the first GEMV by strip and
// input and the second by column, and meet once in between. A last small kernel adds up the
// clusters' sums. A shared expert is one more slot of each token.
#pragma once

#include "cuda/ffn/choice.cuh"
#include "cuda/ffn/epilogue.cuh"
#include "cuda/ffn/sm90/gemv/pace.cuh"
#include "cuda/ffn/sm90/weight_loader.cuh"
#include "cuda/mma_sync.cuh"

namespace moe::cuda::sm90::gemv {

// Each warpgroup has a producer warp.
inline constexpr int kThreads = kConsumerThreads + kWarpgroups * kWarp;
inline constexpr int kMostStages = 6;

struct Stack {
  CUtensorMap maps[2];
  Gemm up;
  Projection down;
};

struct Parameters {
  Stack routed, shared;
  Choices choices;
  Reals slot_weights;
  const float* shared_gates;
  const void* input;
  float* partial_sums;  // [T, clusters for each token, H]
  Plan plan;
  Traffic traffic;
  int stages, stages_in_flight;
};

// A stage has several k-blocks of one strip, or one k-block of several strips.
template <class Decoder>
inline constexpr int kStripsPerStage = std::max(kPacking<Decoder>, 2);
template <class Decoder>
using Loader = WeightLoader<Decoder, kStripsPerStage<Decoder>>;

// A warpgroup's ring. Codes come first, since the swizzle needs them on 1024-byte boundaries.
template <class Decoder>
class Ring : public Pipeline {
 public:
  static constexpr int kCodeBytes = Loader<Decoder>::kCodeBytes,
                       kScaleBytes = Loader<Decoder>::kScaleBytes;
  static constexpr int kBytesPerStage =
      kWarpgroups * (kCodeBytes + kScaleBytes + sizeof(StageBarriers));

  __device__ Ring(char* shared, int stages, int warpgroup)
      : Pipeline(reinterpret_cast<StageBarriers*>(shared + stages * kBytesPerStage) -
                     (warpgroup + 1) * stages,
                 stages),
        codes_(shared + warpgroup * stages * kCodeBytes),
        scales_(shared + stages * (kWarpgroups * kCodeBytes + warpgroup * kScaleBytes)) {}

  __device__ char* codes(int strip = 0) const {
    return codes_ + stage() * kCodeBytes + strip * Decoder::kStripBytes;
  }
  __device__ char* scales(int strip = 0) const {
    return scales_ + stage() * kScaleBytes + strip * Decoder::kScaleBytes;
  }

 private:
  char *codes_, *scales_;
};

// 1. A warpgroup's part of the work. All but the expert is known before the inputs are.

template <class Decoder>
struct Work {
  static constexpr int kStageSpan =
      kStripsPerStage<Decoder> * kBlockK;  // inputs, or output columns
  static_assert(kBlockK == kStripColumns);

  int cluster, token, slot;  // the slot is negative for the shared expert
  int rank, ranks;           // among the cluster's warpgroups
  // Neighbouring clusters take neighbouring columns at the same time, which DRAM rewards.
  int first_panel, panel_step, units;
  int spans;  // stages across H

  __device__ Work(const Parameters& p, int warpgroup) {
    const Plan& plan = p.plan;
    const unsigned per_token = plan.clusters_per_token(p.choices.top_k);
    cluster = blockIdx.x / plan.cluster, token = cluster / per_token;
    rank = blockIdx.x % plan.cluster * kWarpgroups + warpgroup, ranks = plan.cluster * kWarpgroups;
    const int part = cluster % per_token,
              choice = min(part / plan.clusters_per_slot, p.choices.top_k);
    slot = choice < p.choices.top_k ? token * p.choices.top_k + choice : -1;
    first_panel = part - choice * plan.clusters_per_slot;
    panel_step = slot >= 0 ? plan.clusters_per_slot : plan.shared_clusters;
    units = ceil_div(unsigned(stack(p).up.panels() - first_panel), unsigned(panel_step));
    spans = ceil_div(unsigned(p.routed.down.outputs), kStageSpan);
  }

  __device__ const Stack& stack(const Parameters& p) const { return (&p.routed)[slot < 0]; }
  __device__ int panel(int unit) const { return first_panel + unit * panel_step; }

  // In the first GEMV.
  __device__ int strip() const { return rank % kStrips; }
  __device__ int first_span() const { return rank / kStrips; }
  __device__ int span_step() const { return ranks / kStrips; }

  // The stages that it loads in each of the two.
  __device__ float2 loads() const {
    const auto count = [&](int first, unsigned step) {
      return float(units * ((spans + step - 1 - first) / step));
    };
    return {count(first_span(), span_step()), count(rank, ranks)};
  }
};

// 2. Producers. They run on into the second matrix while the consumers meet.

template <class Decoder>
__device__ __forceinline__ void produce(const Parameters& p, const Work<Decoder>& work,
                                        Ring<Decoder> ring, int expert, Pace pace, float2 loads) {
  constexpr int kCount = kStripsPerStage<Decoder>;
  const Stack& stack = work.stack(p);
  Pipeline oldest = ring;
  int in_flight = 0;
  const auto load = [&](const CUtensorMap& map, auto strip_at) {
    if (++in_flight > p.stages_in_flight) oldest.wait_until_full(), oldest.advance();
    ring.wait_until_empty();
    pace.await_turn();
    Loader<Decoder>::load(map, uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST), ring, ring.codes(),
                          ring.scales(), strip_at);
    if constexpr (Loader<Decoder>::kUsesCpAsync) ring.mark_full_after_copies();
    __syncwarp();
    ring.advance();
  };

  constexpr float kShareOfFirstMatrix = 2.0f / 3;
  pace.spread(loads.x, 0.0f, kShareOfFirstMatrix);
#pragma unroll 1
  for (int unit = 0; unit < work.units; ++unit) {
    const int column = stack.up.strip_column(work.panel(unit), work.strip());
#pragma unroll 1
    for (int span = work.first_span(); span < work.spans; span += work.span_step())
      load(stack.maps[0],
           [&](int i) { return Strip{stack.up.weights, expert, column, span * kCount + i}; });
  }
  pace.spread(loads.y, kShareOfFirstMatrix, 1.0f);
#pragma unroll 1
  for (int span = work.rank; span < work.spans; span += work.ranks) {
#pragma unroll 1
    for (int unit = 0; unit < work.units; ++unit)
      load(stack.maps[1], [&](int i) {
        return Strip{stack.down, expert, (span * kCount + i) * kStripColumns, work.panel(unit)};
      });
  }
  asm volatile("cp.async.wait_all;");
}

// 3. Consumers.

template <class Decoder>
class Consumer {
 public:
  using T = typename Decoder::Element;

  __device__ Consumer(const Parameters& p, const Work<Decoder>& work, Ring<Decoder> ring,
                      char* scratch)
      : p_(p),
        work_(work),
        stack_(work.stack(p)),
        ring_(ring),
        hidden_(p.routed.down.outputs),
        meeting_(reinterpret_cast<StageBarriers*>(scratch), 1),
        activated_(reinterpret_cast<T*>(scratch + sizeof(StageBarriers))),
        x_(activated_ + kMostUnits * kStripColumns),
        up_terms_(reinterpret_cast<float2*>(x_ + round_up(hidden_, 4 * kBlockK))),
        sums_(reinterpret_cast<float*>(up_terms_ + p.plan.units_each * kPanelColumns)) {}

  __device__ void expect_sums() const {
    meeting_.barriers(0).initialize(1, 1);
    meeting_.mark_full_after_bytes(work_.units * work_.ranks * kStripColumns * sizeof(float));
  }

  // Into shared memory, padded with zeros to whole stages.
  __device__ void start_copying_token() const {
    const T* x = static_cast<const T*>(p_.input) + work_.token * hidden_;
#pragma unroll 1
    for (int i = threadIdx.x * kHalvesPerVector; i < work_.spans * work_.kStageSpan;
         i += kConsumerThreads * kHalvesPerVector)
      copy_vector_async(x_ + i, x + i, i < hidden_);
  }

  __device__ void run(int expert) {
    expert_ = expert;
    weight_ = work_.slot < 0 ? (p_.shared_gates ? p_.shared_gates[work_.token] : 1.0f)
                             : (p_.slot_weights.data ? p_.slot_weights[work_.slot] : 1.0f);
#pragma unroll 1
    for (int column = threadIdx.x * 16; column < hidden_ && has_down_terms();
         column += kConsumerThreads * 16)
      ColumnTerms<Decoder>::prefetch(stack_.down, expert, column);
    load_up_terms();
    asm volatile("cp.async.wait_all;" ::: "memory");
    synchronize();

    first_gemv();
    p_.plan.cluster > 1 ? meeting_.wait_until_full() : synchronize();
    if (unit() < work_.units) activate_feature();
    synchronize();
    second_gemv();
  }

  // For a slot that has no expert.
  __device__ void fill_sums(float value) const {
    for (int i = blockIdx.x % p_.plan.cluster * kConsumerThreads + threadIdx.x; i < hidden_;
         i += p_.plan.cluster * kConsumerThreads)
      p_.partial_sums[work_.cluster * hidden_ + i] = value;
  }

 private:
  static constexpr int kCount = kStripsPerStage<Decoder>;
  // All 8 of an mma's tokens are the one token, so [2*half] is the sum for fragment_column(half).
  using Sums = float[4];
  using Inputs = uint32_t[2][4];

  static __device__ void synchronize() { __barrier_sync_count(1, kConsumerThreads); }

  static __device__ __forceinline__ void load_inputs(const T* from, Inputs& to) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      load_matrices(reinterpret_cast<const char*>(from) + (4 * i + lane_index() / 8) * kVectorBytes,
                    to[i]);
  }

  // Adds the stage's i-th strip times 64 inputs. Where it can, it scales products, which are fewer
  // than weights and need no rounding.
  __device__ __forceinline__ void multiply(int i, const Strip& strip, const Inputs& inputs,
                                           Sums& sums) const {
    const StagedStrip staged{strip, ring_.codes(i), ring_.scales(i)};
    Fragments weights;
    float scales[] = {1.0f, 1.0f};
    if constexpr (Decoder::kHasStripScales) {
      Decoder::load_unscaled(staged, weights);
      for (int half = 0; half < 2 && Decoder::scales_weights(strip.weights); ++half)
        scales[half] = Decoder::strip_scale(staged, half);
    } else {
      Decoder::load(staged, weights);
    }
    Sums products = {};
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step)
      mma<T>(products, weights[step], inputs[step / 2] + step % 2 * 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) sums[2 * half] += products[2 * half] * scales[half];
  }

  __device__ __forceinline__ void first_gemv() {
    const Projection weights = stack_.up.weights;
#pragma unroll 1
    for (int unit = 0; unit < work_.units; ++unit) {
      const int column = stack_.up.strip_column(work_.panel(unit), work_.strip());
      Sums sums = {};
#pragma unroll 1
      for (int span = work_.first_span(); span < work_.spans;
           span += work_.span_step(), ring_.advance()) {
        ring_.wait_until_full();
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          Inputs inputs;
          load_inputs(x_ + (span * kCount + i) * kBlockK, inputs);
          multiply(i, {weights, expert_, column, span * kCount + i}, inputs, sums);
        }
        ring_.mark_empty();
      }
      // Of the four lanes that have the same two sums, two send each to every other block.
      const int half = lane_index() % 2;
      float* to = sums_ + (unit * work_.ranks + work_.rank) * kStripColumns + fragment_column(half);
      const float sum = half ? sums[2] : sums[0];
#pragma unroll 1
      for (int block = lane_index() / 2 % 2; block < p_.plan.cluster; block += 2) {
        if (p_.plan.cluster == 1) {
          *to = sum;
        } else {
          cute::store_shared_remote(__float_as_uint(sum), shared_address(to),
                                    shared_address(meeting_.full()), block);
        }
      }
    }
  }

  __device__ __forceinline__ void load_up_terms() const {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < work_.units * kPanelColumns; i += kConsumerThreads) {
      const int first =
          stack_.up.strip_column(work_.panel(i / kPanelColumns), i / kStripColumns % kStrips);
      const ColumnTerms<Decoder> terms(stack_.up.weights, expert_, first + i % kStripColumns);
      up_terms_[i] = {terms.scale(), terms.bias()};
    }
  }

  // Between the GEMVs, there is a thread for each feature of each unit.
  static __device__ int unit() { return threadIdx.x / kStripColumns; }

  __device__ __forceinline__ void activate_feature() const {
    const Gemm& up = stack_.up;
    const int feature = threadIdx.x % kStripColumns;
    const OperandColumns at(up, feature);
    const int columns[] = {at.gate, at.up};
    float operands[2] = {}, value;
    const float* from = sums_ + unit() * work_.ranks * kStripColumns;
#pragma unroll 1
    for (int block = 0; block < p_.plan.cluster; ++block, from += kWarpgroups * kStripColumns) {
      for (int i = 0; i < 2; ++i)
        operands[i] += from[columns[i]] + from[kPanelColumns + columns[i]];
    }
    for (int i = 0; i < 2; ++i) {
      const auto [scale, bias] = up_terms_[unit() * kPanelColumns + columns[i]];
      operands[i] = operands[i] * scale + bias;
    }
    with_formula(up.activation, [&](auto formula) {
      value = activate(formula, up.activation, operands[0], operands[1]);
    });
    activated_[threadIdx.x] =
        T(work_.panel(unit()) * kStripColumns + feature < up.output_columns() ? value : 0.0f);
  }

  __device__ bool has_down_terms() const {
    return Decoder::has_column_scales(stack_.down) || stack_.down.bias;
  }

  __device__ __forceinline__ void second_gemv() {
    const Projection weights = stack_.down;
    // The four lanes that have the same sums each finish one half of every other strip.
    const int half = lane_index() % 2, parity = lane_index() / 2 % 2;
#pragma unroll 1
    for (int span = work_.rank; span < work_.spans; span += work_.ranks) {
      const int first = span * work_.kStageSpan + parity * kStripColumns + fragment_column(half);
      ColumnTerms<Decoder> terms[kCount / 2];
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) terms[i] = {weights, expert_, first + i * kPanelColumns};
      Sums sums[kCount] = {};
#pragma unroll 1
      for (int unit = 0; unit < work_.units; ++unit, ring_.advance()) {
        Inputs inputs;
        load_inputs(activated_ + unit * kStripColumns, inputs);
        ring_.wait_until_full();
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          multiply(i, {weights, expert_, (span * kCount + i) * kStripColumns, work_.panel(unit)},
                   inputs, sums[i]);
        ring_.mark_empty();
      }
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float sum = parity ? (half ? sums[2 * i + 1][2] : sums[2 * i + 1][0])
                                 : (half ? sums[2 * i][2] : sums[2 * i][0]);
        const float value =
            sum * terms[i].scale() + (work_.first_panel == 0 ? terms[i].bias() : 0.0f);
        if (const int column = first + i * kPanelColumns; column < hidden_)
          p_.partial_sums[work_.cluster * hidden_ + column] = weight_ * value;
      }
    }
  }

  const Parameters& p_;
  const Work<Decoder>& work_;
  const Stack& stack_;
  Ring<Decoder> ring_;
  int hidden_, expert_;
  float weight_;
  Pipeline meeting_;  // full when the whole cluster's sums are here
  T *activated_, *x_;
  float2* up_terms_;  // [units, panel columns]: scale and bias
  float* sums_;       // [units, ranks, strip columns]
};

// 4. The kernel.

// The limit on registers leaves room for the next kernel's blocks to wait beside ours.
template <class Decoder>
__global__ void __maxnreg__(80) gemv_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const int warp = uniform(threadIdx.x / kWarp), producer = warp - kConsumerThreads / kWarp;
  const int warpgroup = producer < 0 ? warp / kWarpgroupWarps : producer;
  const Work<Decoder> work(p, warpgroup);
  const Ring<Decoder> ring(shared, p.stages, warpgroup);
  Consumer<Decoder> consumer(p, work, ring, shared + p.stages * ring.kBytesPerStage);
  float2 loads = {};
  if (producer >= 0) {
    loads = work.loads();
    if (lane_index() < p.stages)
      ring.barriers(lane_index())
          .initialize(1 + Loader<Decoder>::kUsesCpAsync * kWarp, kWarpgroupThreads);
    if (producer == 0 && lane_index() == 0) consumer.expect_sums();
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    if (producer < 2 && lane_index() == 0)
      cute::prefetch_tma_descriptor(&work.stack(p).maps[producer]);
    if (p.choices.ids.data) prefetch(p.choices.ids.data);
  }
  // Also makes sure that the other blocks run before we write to their memory.
  p.plan.cluster > 1 ? cute::cluster_sync() : __syncthreads();
  await_inputs();
  admit_next_kernel();

  if (producer < 0) consumer.start_copying_token();
  const int expert = work.slot >= 0 ? uniform(expert_of(p.choices, work.slot)) : 0;
  if (producer >= 0) {
    if (expert >= 0) produce(p, work, ring, expert, Pace(p.traffic.duration(p.choices)), loads);
  } else if (expert >= 0) {
    consumer.run(expert);
  } else {
    consumer.fill_sums(expert == Choices::kSkipped ? 0.0f : NAN);
    asm volatile("cp.async.wait_all;");
  }
}

}  // namespace moe::cuda::sm90::gemv
