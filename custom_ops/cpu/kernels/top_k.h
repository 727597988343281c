// Chooses each token's experts.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace moe::cpu {
namespace {

// Scores are compared as integers, which leaves one below -inf for what must not be chosen.
constexpr int32_t kExcluded = INT32_MIN;

// clean_score() for a vector.
MOE_INLINE Floats clean_scores(Floats scores) {
  return scores == scores ? min(scores, splat(FLT_MAX)) + 0.0f : -INFINITY;
}

// Turns a float's bits into an integer with the same order, and back.
template <class Bits>
MOE_INLINE Bits flip_negatives(Bits bits) {
  return bits ^ (bits >> 31 & INT32_MAX);
}

MOE_INLINE Ints keys_of(Floats scores, int lanes) {
  return kLaneNumbers<Ints> < lanes ? flip_negatives(Ints(clean_scores(scores))) : kExcluded;
}

MOE_INLINE float score_of(int32_t key) {
  key = flip_negatives(key);
  return read<float>(&key);
}

// The index of the largest of `count` keys, the lowest of equals. It reads whole vectors.
MOE_INLINE int best_of(const int32_t* keys, int count) {
  Ints best = Ints{} + kExcluded, where{};
  for_each_vector(count, [&](int index, int lanes) MOE_INLINE_LAMBDA {
    const Ints key = kLaneNumbers<Ints> < lanes ? read<Ints>(keys + index) : kExcluded;
    where = key > best ? kLaneNumbers<Ints> + index : where;
    best = max(best, key);
  });
  return across_lanes(best == across_lanes(best, max<Ints>) ? where : INT32_MAX, min<Ints>)[0];
}

// Also excludes it. The whole vector is stored, since the next search could not load it soon after
// a store to one lane.
MOE_INLINE int take_best(int32_t* keys, int count) {
  const unsigned best = best_of(keys, count), lane = best % kLanes;
  int32_t* vector = keys + (best - lane);
  write(vector, kLaneNumbers<Words> == lane ? kExcluded : read<Ints>(vector));
  return best;
}

// Writes whole vectors. If every logit is -inf, every probability is 0.
void softmax(const float* logits, int count, float* probabilities) {
  const auto logits_at = [&](int index, int lanes) MOE_INLINE_LAMBDA {
    return kLaneNumbers<Ints> < lanes ? clean_scores(load(logits + index, lanes)) : -INFINITY;
  };
  Floats top = splat(-FLT_MAX), sum{};
  for_each_vector(count, [&](int index, int lanes) { top = max(top, logits_at(index, lanes)); });
  top = across_lanes(top, max<Floats>);
  for_each_vector(count, [&](int index, int lanes) {
    const Floats power = exp_of_negative(logits_at(index, lanes) - top);
    store(probabilities + index, power);
    sum += power;
  });
  sum = max(across_lanes(sum, add<Floats>), splat(1));
  for (int i = 0; i < count; i += kLanes) store(probabilities + i, load(probabilities + i) / sum);
}

Floats sqrt_softplus(Floats x) {
  const Floats root = exp_of_negative((x < 0 ? x : -x) / 2);
  Floats values = max(x, Floats{}) + log_of_one_plus(root * root);
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return x < kSoftplusIsExpBelow ? root : values;
}

class TopK {
 public:
  explicit TopK(const RouteTask& task) : task_(task) {}

  void route(int64_t token) {
    const float* logits = task_.logits + token * task_.experts;
    score(logits);
    rank(token, logits);
    int chosen[kMaxTopK];
    if (task_.scoring == Scoring::kGroupSoftmax) {
      const int size = task_.experts / task_.top_k;
      for (int j = 0; j < task_.top_k; ++j) chosen[j] = j * size + best_of(keys_ + j * size, size);
    } else {
      if (task_.groups > 1) exclude_losing_groups();
      for (int j = 0; j < task_.top_k; ++j) chosen[j] = take_best(keys_, task_.experts);
    }
    weigh(token, logits, chosen);
  }

 private:
  void score(const float* logits) {
    const int experts = task_.experts;
    if (task_.scoring == Scoring::kSoftmax) return softmax(logits, experts, scores_);
    if (task_.scoring == Scoring::kGroupSoftmax) {
      const int size = experts / task_.top_k;
      for (int e = 0; e < experts; e += size) softmax(logits + e, size, scores_ + e);
      return;
    }
    for_each_vector(experts, [&](int e, int lanes) {
      const Floats clean = clean_scores(load(logits + e, lanes));
      store(scores_ + e, task_.scoring == Scoring::kSigmoid        ? sigmoid(clean)
                         : task_.scoring == Scoring::kSqrtSoftplus ? sqrt_softplus(clean)
                                                                   : clean);
    });
  }

  void rank(int64_t token, const float* logits) {
    const float* ranking = task_.ranks_by_logit() ? logits
                           : task_.choice_scores  ? task_.choice_scores + token * task_.experts
                                                  : scores_;
    for_each_vector(task_.experts, [&](int e, int lanes) {
      const Floats bias = task_.bias ? load(task_.bias + e, lanes) : Floats{};
      write(keys_ + e, keys_of(load(ranking + e, lanes) + bias, lanes));
    });
  }

  // The mean of a group's two best scores ranks as their sum does, and cannot overflow.
  float group_score(const int32_t* keys, int size) const {
    if (size == 1 || task_.group_score == GroupScore::kMax)
      return score_of(keys[best_of(keys, size)]);
    Ints first = Ints{} + kExcluded, second = first;
    for_each_vector(size, [&](int index, int lanes) {
      const Ints key = kLaneNumbers<Ints> < lanes ? read<Ints>(keys + index) : kExcluded;
      second = max(second, min(first, key));
      first = max(first, key);
    });
    MOE_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const Ints partner = kLaneNumbers<Ints> ^ distance, other = __builtin_shuffle(first, partner);
      second = max(max(second, __builtin_shuffle(second, partner)), min(first, other));
      first = max(first, other);
    }
    return score_of(first[0]) / 2 + score_of(second[0]) / 2;
  }

  void exclude_losing_groups() {
    const int size = task_.experts / task_.groups;
    for (int group = 0; group < task_.groups; ++group) {
      const float score = clean_score(group_score(keys_ + group * size, size));
      group_keys_[group] = flip_negatives(read<int32_t>(&score));
    }
    for (int kept = 0; kept < task_.kept_groups; ++kept) take_best(group_keys_, task_.groups);
    for (int group = 0; group < task_.groups; ++group) {
      if (group_keys_[group] == kExcluded) continue;  // taken, so kept
      for (int e = group * size; e < (group + 1) * size; ++e) keys_[e] = kExcluded;
    }
  }

  void weigh(int64_t token, const float* logits, const int* chosen) {
    float sum = 0;
    for (int j = 0; j < task_.top_k; ++j) {
      if (clean_score(logits[chosen[j]]) == -INFINITY) scores_[chosen[j]] = 0;
      sum += scores_[chosen[j]] * kScoreSumUnit;
    }
    float* dense = task_.dense_weights ? task_.dense_weights + token * task_.experts : nullptr;
    if (dense) __builtin_memset(dense, 0, task_.experts * sizeof(float));
    for (int j = 0; j < task_.top_k; ++j) {
      const float weight = routing_weight(scores_[chosen[j]], sum, task_.renormalize, task_.scale);
      task_.ids.set(token * task_.top_k + j, chosen[j]);
      task_.weights[token * task_.top_k + j] = weight;
      if (dense) dense[chosen[j]] = weight;
    }
  }

  static constexpr int kCapacity = kMaxExperts + kLanes;

  const RouteTask task_;
  alignas(Floats) float scores_[kCapacity];
  alignas(Ints) int32_t keys_[kCapacity];
  alignas(Ints) int32_t group_keys_[kCapacity];
};

void route(const RouteTask& task, int64_t first_token, int64_t end_token) {
  TopK top_k(task);
  for (int64_t token = first_token; token < end_token; ++token) top_k.route(token);
}

}  // namespace
}  // namespace moe::cpu
