// What a back end is asked to do: checked sizes and plain pointers, one record per kind of work.
//
// T tokens, H hidden size, I expert width, E experts, k experts per token, R = T*k rows.
// Arrays are contiguous and aligned only to their element. A null pointer is an absent option.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/activations.h"
#include "core/formats.h"
#include "core/scalar.h"
#include "core/tensor.h"

namespace moe {

inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 64;
inline constexpr int64_t kMaxRows = INT32_MAX;

// Scratch memory on the op's device, aligned to 64 bytes or better, valid until the op returns.
class Workspace {
 public:
  virtual void* allocate(size_t bytes) = 0;

 protected:
  ~Workspace() = default;
};

// An array of int32 or int64.
struct Indices {
  void* data = nullptr;
  bool wide = false;

  Indices() = default;
  Indices(int32_t* values) : data(values) {}
  Indices(const Tensor& tensor) : data(tensor.data), wide(tensor.dtype == DType::kInt64) {}

  MOE_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  MOE_INLINE void set(int64_t i, int32_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = value;
    }
  }
};

// An array of float32, bfloat16 or float16.
struct Reals {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  Reals() = default;
  Reals(const float* values) : data(values) {}
  Reals(const Tensor& tensor) : data(tensor.data), dtype(tensor.dtype) {}

  MOE_INLINE float operator[](int64_t i) const {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
    const uint16_t bits = static_cast<const uint16_t*>(data)[i];
    return dtype == DType::kBFloat16 ? float_of_bits(uint32_t{bits} << 16) : widen_float16(bits);
  }
};

enum class Scoring {
  kSoftmax,
  kSigmoid,
  kSqrtSoftplus,
  kNone,
  kGroupSoftmax,  // k groups with a softmax in each; slot j is the winner of group j
};

// What ranks a group of experts: the sum of its two best scores, or its best one.
enum class GroupScore { kTop2, kMax };

struct RouteTask {
  int64_t tokens = 0;
  int experts = 0;
  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  int groups = 1;
  int kept_groups = 1;
  GroupScore group_score = GroupScore::kTop2;
  bool renormalize = false;
  float scale = 1.0f;
  const float* logits = nullptr;         // [T,E]
  const float* bias = nullptr;           // [E], optional
  const float* choice_scores = nullptr;  // [T,E], optional: stands for p + bias
  Indices ids;                           // out [T,k]
  float* weights = nullptr;              // out [T,k]
  float* dense_weights = nullptr;        // out [T,E], optional: zero but for the chosen

  // Then the logits rank the experts as their scores do, and without rounding or underflow.
  MOE_INLINE bool ranks_by_logit() const { return !bias && !choice_scores && groups == 1; }
};

struct DispatchTask {
  RouteTask route;  // with int32 ids
  int64_t hidden = 0;
  DType dtype{};
  DType permuted_dtype{};            // `dtype`, or kInt8 or kFloat8 to quantise in the copy
  const void* input = nullptr;       // [T,H]
  const float* in_scale = nullptr;   // [E], when quantising
  void* permuted = nullptr;          // out [R,H]
  int64_t* prefix_sums = nullptr;    // out [E], inclusive
  int32_t* row_of_slot = nullptr;    // out [k,T]
  int32_t* expert_of_row = nullptr;  // out [R]
};

// A float32 factor for each matrix, for each of its halves, or for each column: [E] or [E,1],
// [E,2], and [E,N] or [E,N,1].
struct ColumnScales {
  const float* data = nullptr;
  int per_expert = 0;
  int columns_each = 0;

  MOE_INLINE const float* of(int64_t expert, int column) const {
    return data + expert * per_expert + unsigned(column) / unsigned(columns_each);
  }
};

// One matrix per expert, for out[n] = sum over k of in[k] * W[k,n], plus bias[n].
struct Projection {
  int64_t inputs = 0;   // K
  int64_t outputs = 0;  // N
  const void* weight = nullptr;
  const void* bias = nullptr;   // [E,N], optional
  const void* scale = nullptr;  // for groups or blocks, as the format's ScaleLayout says
  int64_t group_size = 0;       // K for one scale a column
  WeightLayout layout = WeightLayout::kKN;
  const int8_t* zero_point = nullptr;  // optional, like `scale`
  ColumnScales column_scales = {};     // NVFP4's global scales, or FP8's in place of `scale`
};

// With `batch_invariant`, here and below, a token's bits do not depend on the other tokens.
struct RouterTask {
  int64_t tokens = 0;
  DType dtype{};
  const void* input = nullptr;         // [T,H]
  Projection gate;                     // H -> E, with a float32 bias
  float* logits = nullptr;             // out [T,E]
  DType gate_dtype = DType::kFloat32;  // or `dtype`
  bool batch_invariant = false;
};

struct ExpertWeights {
  int experts = 0;
  DType dtype{};  // of activations, biases and dense weights
  WeightFormat format{};
  Activation activation{};
  Projection up_gate;  // H -> 2I, or I if ungated
  Projection down;     // I -> H

  int64_t hidden() const { return up_gate.inputs; }
  int64_t width() const { return down.inputs; }
};

enum class RowLayout {
  kPrefixSums,  // rows are packed by expert; those past the last sum become zero
  kPadded,      // rows / E slots an expert, of which the first `counts[e]` are used
  kOneExpert,   // every row is for expert 0
};

// Counts that are negative, decrease or overrun the rows throw on the CPU and give NaN on the GPU.
struct FfnTask {
  ExpertWeights weights;
  int64_t rows = 0;
  RowLayout layout{};
  Indices counts;               // [E], as `layout` says
  const void* input = nullptr;  // [rows,H]
  void* output = nullptr;       // out [rows,H]
  int64_t expected_rows = -1;   // with kPadded, a guess at how many are used; negative if none
  bool batch_invariant = false;
};

// A slot with a negative id or row is left out of both sums. A row past `rows`, or with a bias an
// id past `experts`, throws on the CPU and makes the token NaN on the GPU.
struct ReduceTask {
  int64_t tokens = 0;
  int top_k = 0;
  int64_t hidden = 0;
  int64_t rows = 0;
  int experts = 0;  // known only with a bias
  DType dtype{};
  bool renormalize = false;
  float scale = 1.0f;
  const void* input = nullptr;  // [rows,H]
  Reals weights;                // [T,k]
  Indices row_of_slot;          // [k,T]
  Indices ids;                  // [T,k]
  const void* bias = nullptr;   // [E,H], optional
  void* output = nullptr;       // out [T,H]
};

// Caller-supplied expert ids, which may repeat within a token, and where each expert's weights are.
struct Choices {
  static constexpr int kSkipped = -1;
  static constexpr int kInvalid = -2;  // throws on the CPU, makes the token NaN on the GPU

  int64_t tokens = 0;
  int top_k = 0;
  int all_experts = 0;
  int local_experts = 0;
  Indices ids;                          // [T,k]
  const int32_t* expert_map = nullptr;  // [all_experts], optional

  MOE_INLINE int64_t slots() const { return tokens * top_k; }

  // The local expert of slot t*k + j, or kSkipped, or kInvalid.
  MOE_INLINE int expert_of(int64_t slot) const { return local_expert(ids[slot]); }

  MOE_INLINE int local_expert(int64_t id) const {
    if (id < 0) return kSkipped;
    if (id >= all_experts) return kInvalid;
    const int local = expert_map ? expert_map[id] : static_cast<int>(id);
    return local < 0 ? kSkipped : local < local_experts ? local : kInvalid;
  }
};

struct ExpertsTask {
  ExpertWeights weights;
  Choices choices;
  const void* input = nullptr;   // [T,H]
  Reals slot_weights;            // [T,k]
  const void* addend = nullptr;  // [T,H], optional: joins the float32 sum
  void* output = nullptr;        // out [T,H]
  bool batch_invariant = false;
};

// From x to the output. The arrays between the steps are the back end's to provide.
struct BlockTask {
  RouterTask router;
  RouteTask route;
  ExpertsTask routed;
  std::optional<ExpertWeights> shared;
  std::optional<RouterTask> shared_gate;  // H -> 1: the shared expert is weighted by its sigmoid
};

// Skipped slots are left out. So are invalid ones on the GPU, which has no NaN to give here.
struct AlignTask {
  Choices choices;
  int block_size = 0;
  int64_t capacity = 0;              // R + E * (block_size - 1)
  int32_t* sorted_slots = nullptr;   // out [capacity], R where unused
  int32_t* block_experts = nullptr;  // out [ceil(capacity / block_size)], -1 where unused
  int32_t* padded_total = nullptr;   // out [1]
};

}  // namespace moe
