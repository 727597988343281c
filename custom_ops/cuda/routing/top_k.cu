// Top-k routing: a warp for each token, with the token's scores in registers.
#include "cuda/routing/routing.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {
namespace {

constexpr int kWarpsPerBlock = 4;
constexpr int kSlotsPerLane = kMaxTopK / kWarp;
// Runs too long for registers live in local memory. Whole groups may double a lane's fair share.
constexpr int kLongestRun = 2 * kMaxExperts / kWarp;
constexpr int kNoExpert = INT32_MAX;

// Each lane holds a run of consecutive experts: part of one group, or several whole groups.
struct Runs {
  int group_size;
  int lanes_per_group = 1;  // a power of two
  int groups_per_lane;
  int length;

  explicit Runs(const RouteTask& task)
      : group_size(task.experts / task.groups), groups_per_lane(ceil_div(task.groups, kWarp)) {
    while (2 * lanes_per_group * task.groups <= kWarp) lanes_per_group *= 2;
    length = ceil_div(group_size, lanes_per_group) * groups_per_lane;
  }
};

// Integers that order as the floats do, for the warp's one-instruction max. Zero is below -inf.
__device__ uint32_t key_of(float score) {
  const int32_t bits = __float_as_int(score);
  return bits ^ ((bits >> 31) | INT32_MIN);
}

__device__ float warp_max(float value) {
  const int32_t key = __reduce_max_sync(kAllLanes, key_of(value));
  return __int_as_float(key ^ ((~key >> 31) | INT32_MIN));
}

__device__ float warp_sum(float value) {
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// A softmax over nothing but -inf is zero everywhere: these two keep 0/0 out of it.
__device__ float softmax_offset(float largest) { return fmaxf(largest, -FLT_MAX); }
__device__ float softmax_factor(float sum) { return sum > 0.0f ? __frcp_rn(sum) : 0.0f; }

__device__ float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// Not inlined, or the usual scorings would have to jump over many copies of it.
__device__ __noinline__ float sqrt_softplus(float x) {
  const float root = __expf(-fabsf(x) / 2);
  return x < kSoftplusIsExpBelow ? root : sqrtf(fmaxf(x, 0.0f) + log_of_one_plus(root * root));
}

struct Scorer {
  Scoring scoring;
  float offset = 0.0f;
  float factor = 1.0f;

  __device__ float operator()(float logit) const {
    if (scoring == Scoring::kSoftmax) return __expf(logit - offset) * factor;
    if (scoring == Scoring::kSigmoid) return sigmoid(logit);
    return scoring == Scoring::kSqrtSoftplus ? sqrt_softplus(logit) : logit;
  }
};

// Slot j of the token is held by lane j % 32.
struct Slots {
  int expert[kSlotsPerLane] = {};
  float score[kSlotsPerLane] = {};

  __device__ void set(int slot, int its_expert, float its_score) {
#pragma unroll
    for (int i = 0; i < kSlotsPerLane; ++i) {
      if (slot == i * kWarp + lane_index()) expert[i] = its_expert, score[i] = its_score;
    }
  }
};

template <int kCapacity>
class Run {
 public:
  __device__ Run(const RouteTask& task, const Runs& runs)
      : runs_(runs),
        groups_(task.groups),
        ranks_by_best_(runs.group_size == 1 || task.group_score == GroupScore::kMax) {
    const int part = lane_index() & (runs.lanes_per_group - 1);
    group_ = (lane_index() >> (__ffs(runs.lanes_per_group) - 1)) * groups_per_lane();
    first_ = group_ * runs.group_size + part * runs.length;
    const int end = min((group_ + groups_per_lane()) * runs.group_size, task.experts);
    count_ = max(0, min(runs.length, end - first_));
  }

  template <class Body>
  __device__ void for_each(Body body) const {
    for_each_of_group(kInRegisters ? 0 : kEveryGroup, body);
  }

  // Calls use(i, row[first + i]) for each of this lane's experts.
  template <class Use>
  __device__ void read(const float* row, Use use) const {
    if constexpr (kInRegisters && kCapacity % 4 == 0) {
      if (count_ == kCapacity && is_vector_aligned(row + first_, 0)) {
        Vector<float> vectors[kCapacity / 4];
        for_each([&](int i) {
          if (i % 4 == 0)
            vectors[i / 4] = *reinterpret_cast<const Vector<float>*>(row + first_ + i);
        });
        return for_each([&](int i) { use(i, vectors[i / 4].at[i % 4]); });
      }
    }
    for_each([&](int i) { use(i, i < count_ ? row[first_ + i] : -INFINITY); });
  }

  // Turns scores into keys. Padding and the experts of losing groups get zero.
  __device__ void make_keys(const float* scores, int kept_groups, uint32_t* keys) const {
    for_each([&](int i) { keys[i] = i < count_ ? key_of(scores[i]) : 0; });
    if (groups_ == 1) return;

    float ranks[kInRegisters ? 1 : kMaxExperts / kWarp];
    for (int g = 0; g < groups_per_lane(); ++g) ranks[g] = rank_of_group(scores, g);
    for (int g = 0; g < groups_per_lane(); ++g) {
      if (groups_ahead_of(ranks, g) >= kept_groups)
        for_each_of_group(g, [&](int i) { keys[i] = 0; });
    }
  }

  // Removes the warp's largest key and returns its expert, the lowest if there are several.
  __device__ int pop_best(uint32_t* keys) const {
    uint32_t best = 0;
    int expert = kNoExpert;
    for_each([&](int i) {
      if (keys[i] > best) best = keys[i], expert = first_ + i;
    });
    const bool wins = best == __reduce_max_sync(kAllLanes, best);
    expert = __reduce_min_sync(kAllLanes, wins ? expert : kNoExpert);
    for_each([&](int i) { keys[i] = i == expert - first_ ? 0 : keys[i]; });
    return expert;
  }

 private:
  static constexpr bool kInRegisters = kCapacity < kLongestRun;
  static constexpr int kEveryGroup = -1;

  __device__ int groups_per_lane() const { return kInRegisters ? 1 : runs_.groups_per_lane; }

  template <class Body>
  __device__ void for_each_of_group(int g, Body body) const {
    if constexpr (kInRegisters) {
#pragma unroll
      for (int i = 0; i < kCapacity; ++i) body(i);
    } else {
      const int end = g == kEveryGroup ? count_ : min(count_, (g + 1) * runs_.group_size);
      for (int i = max(g, 0) * runs_.group_size; i < end; ++i) body(i);
    }
  }

  // The largest score of this lane's g-th group, or the sum of the two largest.
  __device__ float rank_of_group(const float* scores, int g) const {
    float first = -INFINITY, second = -INFINITY;
    const auto offer = [&](float score) {
      second = fmaxf(second, fminf(first, score));
      first = fmaxf(first, score);
    };
    for_each_of_group(g, [&](int i) { offer(scores[i]); });
    for (int step = 1; step < runs_.lanes_per_group; step *= 2) {
      const float their_second = __shfl_xor_sync(kAllLanes, second, step);
      offer(__shfl_xor_sync(kAllLanes, first, step));
      second = fmaxf(second, their_second);
    }
    return ranks_by_best_ ? first : first + second;
  }

  // The lanes of a group share out the rivals to compare it with.
  __device__ int groups_ahead_of(const float* ranks, int g) const {
    const int lanes = runs_.lanes_per_group;
    const int holders = kInRegisters ? groups_ : ceil_div(groups_, groups_per_lane());
    int ahead = 0;
    for (int turn = 0; turn < holders; turn += lanes) {
      const int holder = turn + (lane_index() & (lanes - 1));
      for (int h = 0; h < groups_per_lane(); ++h) {
        const int rival = holder * groups_per_lane() + h;
        const float rank = __shfl_sync(kAllLanes, ranks[h], holder * lanes);
        ahead += rival < groups_ && (rank > ranks[g] || (rank == ranks[g] && rival < group_ + g));
      }
    }
    for (int step = 1; step < lanes; step *= 2) ahead += __shfl_xor_sync(kAllLanes, ahead, step);
    return ahead;
  }

  const Runs& runs_;
  int groups_;
  bool ranks_by_best_;
  int group_;  // the first that this lane has a part of
  int first_;
  int count_;
};

template <int kCapacity>
__device__ Slots choose_top_k(const RouteTask& task, const Run<kCapacity>& run, int64_t token,
                              const float* logits) {
  float scores[kCapacity];
  run.read(logits, [&](int i, float logit) { scores[i] = clean_score(logit); });

  Scorer score{task.scoring};
  if (task.scoring == Scoring::kSoftmax) {
    float largest = -INFINITY, sum = 0.0f;
    run.for_each([&](int i) { largest = fmaxf(largest, scores[i]); });
    score.offset = softmax_offset(warp_max(largest));
    // Where the factor would neither rank the experts nor survive renormalising, it can stay one.
    if (!task.renormalize || !task.ranks_by_logit()) {
      run.for_each([&](int i) { sum += __expf(scores[i] - score.offset); });
      score.factor = softmax_factor(warp_sum(sum));
    }
  }

  // Padding reads as -inf from either source, so that it cannot lift a group's rank.
  if (task.choice_scores) {
    run.read(task.choice_scores + token * task.experts,
             [&](int i, float given) { scores[i] = clean_score(given); });
  } else if (task.bias) {
    run.read(task.bias,
             [&](int i, float bias) { scores[i] = clean_score(score(scores[i]) + bias); });
  } else if (!task.ranks_by_logit()) {
    // No score is below that of -inf, and a group of two or more has two real ones.
    run.for_each([&](int i) { scores[i] = score(scores[i]); });
  }

  uint32_t keys[kCapacity];
  run.make_keys(scores, task.kept_groups, keys);
  Slots slots;
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const int count = min(task.top_k - i * kWarp, kWarp);
    if (count <= 0) break;
#pragma unroll 2
    for (int lane = 0; lane < count; ++lane) {
      const int expert = run.pop_best(keys);
      if (lane == lane_index()) slots.expert[i] = expert;
    }
    const float logit = clean_score(logits[slots.expert[i]]);
    if (lane_index() < count && logit != -INFINITY) slots.score[i] = score(logit);
  }
  return slots;
}

__device__ Slots choose_group_winners(const RouteTask& task, const float* all_logits) {
  const int size = task.experts / task.top_k;
  Slots slots;
  for (int group = 0; group < task.top_k; ++group) {
    const float* logits = all_logits + group * size;
    float largest = -INFINITY, sum = 0.0f;
    for (int i = lane_index(); i < size; i += kWarp)
      largest = fmaxf(largest, clean_score(logits[i]));
    largest = warp_max(largest);
    int winner = kNoExpert;
    for (int i = lane_index(); i < size; i += kWarp) {
      const float logit = clean_score(logits[i]);
      sum += __expf(logit - softmax_offset(largest));
      if (logit == largest) winner = min(winner, i);
    }
    winner = __reduce_min_sync(kAllLanes, winner);
    slots.set(group, group * size + winner, softmax_factor(warp_sum(sum)));
  }
  return slots;
}

__device__ void write_slots(const RouteTask& task, int64_t token, const Slots& slots) {
  float sum = 0.0f;
  if (task.renormalize) {
    for (const float score : slots.score) sum += score * kScoreSumUnit;
    sum = warp_sum(sum);
  }
  float* dense = task.dense_weights ? task.dense_weights + token * task.experts : nullptr;
  if (dense) {
    for (int expert = lane_index(); expert < task.experts; expert += kWarp) dense[expert] = 0.0f;
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const int slot = i * kWarp + lane_index();
    if (slot >= task.top_k) break;
    const float weight = routing_weight(slots.score[i], sum, task.renormalize, task.scale);
    task.ids.set(token * task.top_k + slot, slots.expert[i]);
    task.weights[token * task.top_k + slot] = weight;
    if (dense) dense[slots.expert[i]] = weight;
  }
}

// Adds up a token's logits in the warp's own shared memory.
__device__ const float* add_splits(const SplitLogits& logits, int64_t token) {
  extern __shared__ Vector<float> all_sums[];
  const int vectors = logits.pitch / SplitLogits::kPerVector;
  Vector<float>* sums = all_sums + threadIdx.x / kWarp * vectors;
#pragma unroll 1
  for (int first = lane_index(); first < vectors; first += 2 * kWarp) {
    const int second = min(first + kWarp, vectors - 1);  // in flight beside the first
    const Vector<float> both[] = {logits.sum(token, first * SplitLogits::kPerVector),
                                  logits.sum(token, second * SplitLogits::kPerVector)};
    sums[first] = both[0];
    if (first + kWarp < vectors) sums[second] = both[1];
  }
  __syncwarp();
  return sums->at;
}

// The last blocks are the scouts, with a warp each. With 112 registers, a GEMV's block can wait
// beside ours.
template <int kCapacity, bool kSplit>
__global__ void __maxnreg__(kSplit || kCapacity > 8 ? 112 : 64)
    top_k_kernel(RouteTask task, Runs runs, SplitLogits given, float* shared_gates, Scouts scouts) {
  admit_next_kernel();
  int64_t token = int64_t(blockIdx.x) * kWarpsPerBlock + threadIdx.x / kWarp;
  const int scout = blockIdx.x - (gridDim.x - scouts.blocks());
  if (scout >= 0 && threadIdx.x < kWarp)
    token = scouts.token_of(scout), task.top_k = scouts.rank_of(scout) + 1;
  const Run<kCapacity> run(task, runs);
  if (token >= task.tokens) return await_inputs();
  const float* logits = given.row(0, token);
  prefetch(logits + min(lane_index() * kCapacity, task.experts - 1));
  if (task.bias) prefetch(task.bias + min(lane_index() * kCapacity, task.experts - 1));
  await_inputs();
  if (kSplit) logits = add_splits(given, token);
  const Slots slots = task.scoring == Scoring::kGroupSoftmax
                          ? choose_group_winners(task, logits)
                          : choose_top_k(task, run, token, logits);
  if (scout >= 0) {
    if (lane_index() == task.top_k - 1) scouts.fetch(scout, slots.expert[0]);
    return;
  }
  write_slots(task, token, slots);
  if (shared_gates && lane_index() == 0)
    shared_gates[token] = sigmoid(logits[given.pitch - SplitLogits::kPerVector]);
}

template <bool kSplit, int kCapacity = 1>
auto kernel_for(const Runs& runs) {
  if constexpr (kCapacity > 32) {
    return top_k_kernel<kLongestRun, kSplit>;
  } else {
    const bool fits = runs.length <= kCapacity && runs.groups_per_lane == 1;
    return fits ? top_k_kernel<kCapacity, kSplit> : kernel_for<kSplit, 2 * kCapacity>(runs);
  }
}

}  // namespace

void enqueue_top_k(const Gpu& gpu, const RouteTask& task, SplitLogits logits, float* shared_gates,
                   const Scouts& scouts) {
  const Runs runs(task);
  const bool is_split = logits.splits > 1;
  const Grid grid{ceil_div(task.tokens, kWarpsPerBlock) + scouts.blocks(), kWarpsPerBlock * kWarp,
                  is_split ? kWarpsPerBlock * logits.pitch * sizeof(float) : 0};
  gpu.launch(is_split ? kernel_for<true>(runs) : kernel_for<false>(runs), grid, task, runs, logits,
             shared_gates, scouts);
}

void enqueue(const Gpu& gpu, const RouteTask& task) {
  enqueue_top_k(gpu, task, {const_cast<float*>(task.logits), 1, task.experts, task.tokens}, nullptr,
                {});
}

}  // namespace moe::cuda
