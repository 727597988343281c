// The layer for a handful of slots, as matrix-vector products: no sort and no tiles.
//
// A unit is 64 of one slot's I features: a panel of the first matrix and 64 rows of the second.
// Units do not depend on each other, so each block streams its share of both matrices without a
// break. A cluster takes a few units of one token. Its teams split the first product by input and
// the second by column, and meet once in between. A last small kernel adds up the clusters' sums.
#pragma once

#include <cooperative_groups.h>

#include <cute/arch/copy_sm80.hpp>

#include "cuda/ffn/activation.cuh"
#include "cuda/ffn/kernels.cuh"
#include "cuda/ffn/mma_sync.cuh"
#include "cuda/hopper/gemv_plan.cuh"
#include "cuda/hopper/panel_loader.cuh"

namespace moe::cuda::hopper::gemv {

struct Parameters {
  CUtensorMap maps[2];
  Product up, down;
  Choices choices;
  const void* input;
  const float* slot_weights;
  float* partial_sums;  // [T, clusters for each token, H]
  Plan plan;
  int stages;
};

template <class Format>
class Team {
 public:
  using T = typename Format::Element;
  using Loader = PanelLoader<Format, Format::kBoxed ? kWarp : kPanelThreads>;
  static constexpr int kBytesPerStage =
      kTeams * (Loader::kBytes + Loader::kScalesBytes + sizeof(StageBarriers));

  // May come before await_inputs().
  __device__ Team(const Parameters& p, char* shared)
      : p_(p),
        team_(__shfl_sync(kAllLanes, threadIdx.x / kPanelThreads, 0)),
        rank_(blockIdx.x % p.plan.cluster * kTeams + team_),
        ranks_(p.plan.cluster * kTeams),
        strips_(shared + team_ * p.stages * Loader::kBytes),
        scales_(shared + p.stages * (kTeams * Loader::kBytes + team_ * Loader::kScalesBytes)),
        barriers_(reinterpret_cast<StageBarriers*>(shared + p.stages * kBytesPerStage) -
                  (team_ + 1) * p.stages),
        sums_(reinterpret_cast<float*>(shared + p.stages * kBytesPerStage)),
        activated_(reinterpret_cast<T*>(sums_ + p.plan.units_each * ranks_ * kPanelColumns)),
        x_(activated_ + p.plan.units_each * kStripColumns),
        filling_(barriers_, p.stages),
        draining_(filling_) {
    cluster_ = blockIdx.x / p.plan.cluster;
    token_ = cluster_ / p.plan.clusters_per_token;
    // Lane u of each warp keeps what is known of the cluster's u-th unit. Neighbouring
    // clusters take neighbouring columns at the same time, which DRAM rewards.
    const int unit =
        cluster_ % p.plan.clusters_per_token + lane_index() * p.plan.clusters_per_token;
    const int choice = unit / p.up.panels();
    panel_ = unit % p.up.panels();
    slot_ = lane_index() < p.plan.units_each && choice < p.choices.top_k
                ? token_ * p.choices.top_k + choice
                : -1;

    const int hidden = p.up.weights.inputs;
    prefetch(static_cast<const T*>(p.input) + token_ * hidden +
             min(threadIdx.x * kBlockDepth, hidden - 1));
    prefetch(p.choices.ids.data);
    if (threadIdx.x % kPanelThreads < p.stages)
      barriers_[threadIdx.x % kPanelThreads].initialize(Loader::kArrivals, 1);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    // Also makes sure that the other blocks run before we write to their memory.
    cooperative_groups::this_cluster().sync();
  }

  __device__ void run() {
    // Small reads go first: behind the weights they would wait for microseconds.
    expert_ = slot_ >= 0 ? p_.choices.expert_of(slot_) : Choices::kSkipped;
    weight_ = slot_ >= 0 && p_.slot_weights ? p_.slot_weights[slot_] : 1.0f;
    if (warp_of_panel() != 0) copy_token();
    units_ = __ballot_sync(kAllLanes, expert_ >= 0);
    next_ = {units_, rank_, rank_ >= p_.up.blocks()};
#pragma unroll 1
    for (int stage = 0; stage < p_.stages; ++stage) load_next();
    asm volatile("cp.async.wait_group 0;" ::
                     : "memory");  // the token alone: nothing else is in a group
    __syncthreads();

    first_product();
    p_.plan.cluster > 1 ? cooperative_groups::this_cluster().sync() : __syncthreads();
    activate();
    __syncthreads();
    second_product();
  }

 private:
  static __device__ int first_of(unsigned units) { return __ffs(units) - 1; }

  // Into shared memory, padded with zeros to whole blocks.
  __device__ void copy_token() const {
    const int hidden = p_.up.weights.inputs, padded = round_up(hidden, kBlockDepth);
    const T* x = static_cast<const T*>(p_.input) + token_ * hidden;
    // The first warp of each team has the weights to see to.
    constexpr int kCopiers = kThreads - kTeams * kWarp;
    const int copier = threadIdx.x - (team_ + 1) * kWarp;
    if (is_vector_aligned(x, 2 * hidden)) {
#pragma unroll 1
      for (int i = copier * kHalvesPerVector; i < padded; i += kCopiers * kHalvesPerVector) {
        copy_vector_async(x_ + i, x + i, i < hidden);
      }
    } else {
#pragma unroll 4
      for (int i = copier; i < padded; i += kCopiers) x_[i] = i < hidden ? x[i] : T(0.0f);
    }
    cute::cp_async_fence();
  }

  __device__ Strip strip_at(bool down, int unit, int step, int strip) const {
    const int expert = __shfl_sync(kAllLanes, expert_, unit),
              panel = __shfl_sync(kAllLanes, panel_, unit);
    if (down)
      return {p_.down.weights, expert, p_.down.strip_column(step, strip), panel,
              Scaling::kProducts};
    return {p_.up.weights, expert, p_.up.strip_column(panel, strip), step, Scaling::kProducts};
  }

  // Runs ahead through the same order as the two products: units then blocks, panels then units.
  __device__ void load_next() {
    if (!units_ || (next_.down && next_.step >= p_.down.panels())) return;
    if (Format::kBoxed && warp_of_panel() != 0) return;
    const Strip first = strip_at(next_.down, first_of(next_.units), next_.step, 0);
    const int apart = next_.down ? kStripColumns : p_.up.strip_column(0, 1);
    Loader::load(p_.maps[next_.down], uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST), filling_,
                 strips_ + filling_.stage() * Loader::kBytes,
                 scales_ + filling_.stage() * Loader::kScalesBytes, [&](int strip) {
                   return Strip{first.weights, first.expert, first.column + strip * apart,
                                first.block, first.scaling};
                 });
    filling_.advance();

    if (!next_.down && (next_.step += ranks_) < p_.up.blocks()) return;
    next_.units &= next_.units - 1;
    if (!next_.down) next_.step = rank_;
    if (next_.units) return;
    next_ = {units_, next_.down ? next_.step + ranks_ : rank_, true};
  }

  // Adds the next stage times 64 inputs to sums[strip][2*half], which is for fragment_column(half).
  __device__ __forceinline__ void multiply(bool down, int unit, int step, const T* inputs,
                                           float (&sums)[kStrips][4]) {
    // All 8 of the instruction's tokens are the one token.
    uint32_t pairs[2 * kMmaSteps];
#pragma unroll
    for (int i = 0; i < 2 * kMmaSteps; ++i)
      pairs[i] = reinterpret_cast<const uint32_t*>(inputs)[4 * i + lane_index() % 4];
    draining_.wait_until_full();
    const char* scales = scales_ + draining_.stage() * Loader::kScalesBytes;
    Fragments weights[kStrips];
    float factors[kStrips][2];
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const Strip strip = strip_at(down, unit, step, i);
      Format::load(strips_ + draining_.stage() * Loader::kBytes + i * Format::kStripBytes,
                   scales + i * kScaleBytes, strip, weights[i]);
      if constexpr (Format::kScaled) {
        for (int half = 0; half < 2; ++half)
          factors[i][half] = Format::scale_of(scales + i * kScaleBytes, strip, half);
      }
    }
    // There are fewer products to scale than weights.
    float products[kStrips][4] = {};
#pragma unroll
    for (int i = 0; i < kMmaSteps * kStrips; ++i)
      mma<T>((Format::kScaled ? products : sums)[i % 2], weights[i % 2][i / 2], pairs + i / 2 * 2);
#pragma unroll
    for (int i = 0; Format::kScaled && i < 2 * kStrips; ++i)
      sums[i / 2][i % 2 * 2] += products[i / 2][i % 2 * 2] * factors[i / 2][i % 2];
    draining_.advance();
    synchronize_team(team_);
    load_next();
  }

  // The four lanes of a column hold the same four sums, and each looks after one of them.
  static __device__ int my_column() {
    return lane_index() / 2 % 2 * kStripColumns + fragment_column(lane_index() % 2);
  }
  static __device__ float my_sum(const float (&sums)[kStrips][4]) {
    const bool high = lane_index() % 2;
    return lane_index() / 2 % 2 ? (high ? sums[1][2] : sums[1][0])
                                : (high ? sums[0][2] : sums[0][0]);
  }

  __device__ void first_product() {
#pragma unroll 1
    for (unsigned units = units_; units; units &= units - 1) {
      float sums[kStrips][4] = {};
#pragma unroll 1
      for (int block = rank_; block < p_.up.blocks(); block += ranks_) {
        multiply(false, first_of(units), block, x_ + block * kBlockDepth, sums);
      }
      float* to = sums_ + (first_of(units) * ranks_ + rank_) * kPanelColumns + my_column();
#pragma unroll 1
      for (int block = 0; block < p_.plan.cluster; ++block) {
        *cooperative_groups::this_cluster().map_shared_rank(to, block) = my_sum(sums);
      }
    }
  }

  // A thread for each feature of each unit.
  __device__ void activate() const {
    const int unit = threadIdx.x / kStripColumns, feature = threadIdx.x % kStripColumns;
    if (!(units_ >> unit & 1)) return;
    const int expert = __shfl_sync(kAllLanes, expert_, unit),
              panel = __shfl_sync(kAllLanes, panel_, unit);
    const bool interleaved = p_.up.epilogue == Epilogue::kSwigluOai;
    const bool exists = panel * kStripColumns + feature < p_.up.output_columns();
    const int columns[] = {interleaved ? 2 * feature : feature,
                           interleaved ? 2 * feature + 1 : feature + kStripColumns};
    float sums[2] = {};
    const float* from = sums_ + unit * ranks_ * kPanelColumns;
#pragma unroll 1
    for (int rank = 0; rank < ranks_; rank += kTeams) {
#pragma unroll
      for (int i = 0; i < 2 * kTeams; ++i)
        sums[i % 2] += from[(rank + i / 2) * kPanelColumns + columns[i % 2]];
    }
    if (const T* bias = static_cast<const T*>(p_.up.weights.bias); bias && exists) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column =
            p_.up.strip_column(panel, columns[i] / kStripColumns) + columns[i] % kStripColumns;
        sums[i] += float(bias[expert * p_.up.weights.outputs + column]);
      }
    }
    activated_[threadIdx.x] = T(!exists       ? 0.0f
                                : interleaved ? swiglu_oai(sums[0], sums[1])
                                              : swiglu(sums[0], sums[1]));
  }

  __device__ void second_product() {
    const int hidden = p_.down.weights.outputs;
#pragma unroll 1
    for (int panel = rank_; panel < p_.down.panels(); panel += ranks_) {
      float total = 0.0f;
#pragma unroll 1
      for (unsigned units = units_; units; units &= units - 1) {
        float sums[kStrips][4] = {};
        multiply(true, first_of(units), panel, activated_ + first_of(units) * kStripColumns, sums);
        total += __shfl_sync(kAllLanes, weight_, first_of(units)) * my_sum(sums);
      }
      const int column = panel * kPanelColumns + my_column();
      if (column < hidden) p_.partial_sums[cluster_ * hidden + column] = total;
    }
  }

  const Parameters& p_;
  int team_, rank_, ranks_;
  char *strips_, *scales_;
  StageBarriers* barriers_;
  float* sums_;  // [units, ranks, panel columns]
  T *activated_, *x_;
  Pipe filling_, draining_;
  int cluster_, token_;
  int slot_, panel_, expert_;
  float weight_;
  unsigned units_;  // a bit for each that has an expert
  struct {
    unsigned units;
    int step;  // the block of the first product, or the panel of the second
    bool down;
  } next_;
};

template <class Format>
__global__ void __launch_bounds__(kThreads, 1) gemv_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  if (Format::kBoxed && threadIdx.x % kWarp == 0 && threadIdx.x < 2 * kWarp) {
    cute::prefetch_tma_descriptor(&p.maps[threadIdx.x / kWarp]);
  }
  Team<Format> team(p, shared);
  await_inputs();
  admit_next_kernel();
  team.run();
}

}  // namespace moe::cuda::hopper::gemv

namespace moe::cuda::hopper {

template <class Format>
void Gemv<Format>::launch(const Gpu& gpu, const ExpertsTask& task, const gemv::Plan& plan,
                          float* partial_sums) {
  using Team = gemv::Team<Format>;
  const ExpertWeights& weights = task.weights;
  // A long run needs its blocks to keep in step, and they do with less in flight.
  const int bytes_in_flight = (plan.units_each > 2 ? 18 : 36) << 10;
  const int stages = std::min(bytes_in_flight / Team::Loader::kBytes,
                              plan.bytes_for_stages / Team::kBytesPerStage);
  const gemv::Parameters p{{Team::Loader::map(weights.up_gate, weights.experts),
                            Team::Loader::map(weights.down, weights.experts)},
                           {weights.up_gate, epilogue_of(weights.activation)},
                           {weights.down, Epilogue::kLinear},
                           task.choices,
                           task.input,
                           task.slot_weights,
                           partial_sums,
                           plan,
                           stages};
  const Grid grid{task.choices.tokens * plan.clusters_per_token * plan.cluster, gemv::kThreads,
                  size_t(stages * Team::kBytesPerStage + plan.other_bytes), plan.cluster};
  gpu.launch(gemv::gemv_kernel<Format>, grid, p);
}

}  // namespace moe::cuda::hopper
