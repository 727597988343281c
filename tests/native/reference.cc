#include "reference.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "numbers.h"

namespace moe::reference {
namespace {

std::vector<int> best_first(std::vector<int> candidates, const float* score, int count) {
  std::partial_sort(
      candidates.begin(), candidates.begin() + count, candidates.end(),
      [&](int a, int b) { return score[a] != score[b] ? score[a] > score[b] : a < b; });
  candidates.resize(count);
  return candidates;
}

std::vector<int> range(int begin, int count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), begin);
  return values;
}

void softmax(const float* logits, int count, float* p) {
  const float top = *std::max_element(logits, logits + count);
  float sum = 0;
  for (int e = 0; e < count; ++e) sum += p[e] = top == -INFINITY ? 0 : std::exp(logits[e] - top);
  for (int e = 0; e < count; ++e) p[e] = sum > 0 ? p[e] / sum : 0;
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

float weight_at(const ExpertWeights& w, const Projection& p, int64_t e, int64_t k, int64_t n) {
  const int64_t K = p.inputs, N = p.outputs;
  const auto* bytes = static_cast<const uint8_t*>(p.weight);
  if (w.format == WeightFormat::kDense) {
    return load(p.weight, w.dtype,
                e * K * N + (p.layout == WeightLayout::kKN ? k * N + n : n * K + k));
  }
  if (w.format == WeightFormat::kBlockFp8) {
    return float8_value(bytes[(e * N + n) * K + k]) *
           static_cast<const float*>(
               p.scale)[(e * ceil_div(N, 128) + n / 128) * ceil_div(K, 128) + k / 128];
  }
  const float scale =
      load(p.scale, w.dtype, (e * ceil_div(K, p.group_size) + k / p.group_size) * N + n);
  if (w.format == WeightFormat::kInt8) {
    return scale * (bytes[e * K * N + n / 2 * 2 * K + k / 64 * 128 + n % 2 * 64 + k % 64 / 16 * 16 +
                          k % 8 * 2 + k % 16 / 8] -
                    128);
  }
  const int64_t at = e * K * N + n / 4 * 4 * K + k / 64 * 256 + n % 4 * 64 + k % 64 / 32 * 32 +
                     k % 8 / 2 * 8 + k % 2 * 4 + k % 32 / 8;
  return scale * ((bytes[at / 2] >> at % 2 * 4 & 15) - 8);
}

std::vector<float> project(const ExpertWeights& w, const Projection& p, int64_t e,
                           const std::vector<float>& x) {
  const int64_t N = p.outputs;
  std::vector<float> y(N);
  for (int64_t k = 0; k < p.inputs; ++k) {
    for (int64_t n = 0; n < N; ++n) y[n] += x[k] * weight_at(w, p, e, k, n);
  }
  for (int64_t n = 0; p.bias && n < N; ++n) y[n] += load(p.bias, w.dtype, e * N + n);
  return y;
}

std::vector<float> apply_expert(const ExpertWeights& w, int e, const void* input, int64_t row) {
  std::vector<float> x(w.hidden()), a(w.width());
  for (int64_t i = 0; i < w.hidden(); ++i) x[i] = load(input, w.dtype, row * w.hidden() + i);
  const std::vector<float> h = project(w, w.up_gate, e, x);
  for (int64_t i = 0; i < w.width(); ++i) {
    if (w.activation.layout == GateLayout::kHalves) {
      a[i] = h[i] * sigmoid(h[i]) * h[w.width() + i];
    } else {
      const float gate = std::min(h[2 * i], 7.0f);
      const float up = std::clamp(h[2 * i + 1], -7.0f, 7.0f);
      a[i] = (up + 1) * gate * sigmoid(1.702f * gate);
    }
  }
  return project(w, w.down, e, a);
}

}  // namespace

void run(const RouteTask& task) {
  const int E = task.experts, k = task.top_k;
  std::vector<float> logits(E), p(E), s(E), ranks(task.groups);
  for (int64_t t = 0; t < task.tokens; ++t) {
    for (int e = 0; e < E; ++e) p[e] = logits[e] = clean_score(task.logits[t * E + e]);
    std::vector<int> chosen;
    if (task.scoring == Scoring::kGroupSoftmax) {
      for (int first = 0; first < E; first += E / k) {
        softmax(&logits[first], E / k, &p[first]);
        chosen.push_back(best_first(range(first, E / k), logits.data(), 1)[0]);
      }
    } else {
      if (task.scoring == Scoring::kSoftmax) softmax(logits.data(), E, p.data());
      for (int e = 0; e < E; ++e) {
        if (task.scoring == Scoring::kSigmoid) p[e] = sigmoid(logits[e]);
        s[e] = clean_score(task.ranks_by_logit() ? logits[e]
                           : task.choice_scores  ? task.choice_scores[t * E + e]
                                                 : p[e] + (task.bias ? task.bias[e] : 0));
      }
      const int size = E / task.groups;
      for (int g = 0; g < task.groups; ++g) {
        ranks[g] = 0;
        for (int e : best_first(range(g * size, size), s.data(), std::min(size, 2)))
          ranks[g] += s[e] / 2;
      }
      for (int g : best_first(range(0, task.groups), ranks.data(), task.kept_groups)) {
        for (int e : range(g * size, size)) chosen.push_back(e);
      }
      chosen = best_first(chosen, s.data(), k);
    }
    float sum = 0;
    for (int e : chosen) {
      if (logits[e] == -INFINITY) p[e] = 0;
      sum += p[e] * kScoreSumUnit;
    }
    if (task.dense_weights) std::fill_n(task.dense_weights + t * E, E, 0.0f);
    for (int j = 0; j < k; ++j) {
      const float weight = routing_weight(p[chosen[j]], sum, task.renormalize, task.scale);
      task.ids.set(t * k + j, chosen[j]);
      task.weights[t * k + j] = weight;
      if (task.dense_weights) task.dense_weights[t * E + chosen[j]] = weight;
    }
  }
}

void run(const DispatchTask& task) {
  const RouteTask& route = task.route;
  run(route);
  const int64_t slots = route.tokens * route.top_k, H = task.hidden;
  std::vector<int64_t> next(route.experts + 1);
  for (int64_t slot = 0; slot < slots; ++slot) ++next[route.ids[slot] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int e = 0; e < route.experts; ++e) task.prefix_sums[e] = next[e + 1];
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t t = slot / route.top_k, e = route.ids[slot], row = next[e]++;
    task.row_of_slot[slot % route.top_k * route.tokens + t] = row;
    task.expert_of_row[row] = e;
    if (!task.in_scale) {
      for (int64_t i = 0; i < H; ++i)
        store(task.permuted, task.dtype, row * H + i, load(task.input, task.dtype, t * H + i));
      continue;
    }
    const bool integer = task.permuted_dtype == DType::kInt8;
    const float limit = integer ? kInt8Max : kFloat8Max;
    for (int64_t i = 0; i < H; ++i) {
      const float x = std::clamp(limit * task.in_scale[e] * load(task.input, task.dtype, t * H + i),
                                 -limit, limit);
      static_cast<uint8_t*>(task.permuted)[row * H + i] =
          integer ? (x != x ? 0 : static_cast<int>(std::round(x))) : to_float8(x);
    }
  }
}

void run(const FfnTask& task) {
  const ExpertWeights& w = task.weights;
  const int64_t H = w.hidden(), capacity = task.rows / w.experts;
  const bool padded = task.layout == RowLayout::kPadded;
  int64_t end = 0;
  for (int e = 0; e < w.experts; ++e) {
    const int64_t count = task.layout == RowLayout::kOneExpert ? task.rows : task.counts[e];
    const int64_t begin = padded ? e * capacity : end;
    end = padded ? begin + count : count;
    for (int64_t row = begin; row < end; ++row) {
      const std::vector<float> y = apply_expert(w, e, task.input, row);
      for (int64_t i = 0; i < H; ++i) store(task.output, w.dtype, row * H + i, y[i]);
    }
  }
  if (padded) return;
  for (int64_t i = end * H; i < task.rows * H; ++i) store(task.output, w.dtype, i, 0);
}

void run(const ReduceTask& task) {
  const int64_t H = task.hidden;
  for (int64_t t = 0; t < task.tokens; ++t) {
    std::vector<float> sum(H);
    float total = 0;
    for (int j = 0; j < task.top_k; ++j) {
      const int64_t row = task.row_of_slot[j * task.tokens + t], e = task.ids[t * task.top_k + j];
      if (row < 0 || e < 0) continue;
      const float weight = task.weights[t * task.top_k + j];
      total += weight;
      for (int64_t i = 0; i < H; ++i) {
        sum[i] += weight * (load(task.input, task.dtype, row * H + i) +
                            (task.bias ? load(task.bias, task.dtype, e * H + i) : 0));
      }
    }
    const float divisor = task.renormalize ? total + kSumEpsilon : 1;
    for (int64_t i = 0; i < H; ++i)
      store(task.output, task.dtype, t * H + i, sum[i] / divisor * task.scale);
  }
}

void run(const ExpertsTask& task) {
  const Choices& choices = task.choices;
  const ExpertWeights& w = task.weights;
  const int64_t H = w.hidden();
  for (int64_t t = 0; t < choices.tokens; ++t) {
    std::vector<float> sum(H);
    for (int64_t slot = t * choices.top_k; slot < (t + 1) * choices.top_k; ++slot) {
      if (choices.expert_of(slot) < 0) continue;
      const std::vector<float> y = apply_expert(w, choices.expert_of(slot), task.input, t);
      for (int64_t i = 0; i < H; ++i) sum[i] += task.slot_weights[slot] * y[i];
    }
    for (int64_t i = 0; i < H; ++i) {
      store(task.output, w.dtype, t * H + i,
            sum[i] + (task.addend ? load(task.addend, w.dtype, t * H + i) : 0));
    }
  }
}

void run(const AlignTask& task) {
  const Choices& choices = task.choices;
  std::vector<int64_t> next(choices.local_experts);
  for (int64_t slot = 0; slot < choices.slots(); ++slot) {
    if (choices.expert_of(slot) >= 0) ++next[choices.expert_of(slot)];
  }
  std::fill_n(task.sorted_slots, task.capacity, choices.slots());
  std::fill_n(task.block_experts, ceil_div(task.capacity, task.block_size), -1);
  int64_t blocks = 0;
  for (int e = 0; e < choices.local_experts; ++e) {
    const int64_t own = ceil_div(next[e], task.block_size);
    std::fill_n(task.block_experts + blocks, own, e);
    next[e] = blocks * task.block_size;
    blocks += own;
  }
  *task.padded_total = blocks * task.block_size;
  for (int64_t slot = 0; slot < choices.slots(); ++slot) {
    if (choices.expert_of(slot) >= 0) task.sorted_slots[next[choices.expert_of(slot)]++] = slot;
  }
}

}  // namespace moe::reference
