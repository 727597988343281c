// The router's float32 product, on the tensor cores.
//
// They take TF32, which holds a 16-bit value exactly and a float32 one as two terms. A warp has a
// tile of logits and a stretch of H to itself, and reads its operands straight into registers: the
// order of a sum's terms is free, so each lane takes whole vectors.
#include <cute/arch/mma_sm80.hpp>

#include "cuda/elements.cuh"

namespace moe::cuda {
namespace {

constexpr int kTileTokens = 64, kTileExperts = 32, kDepth = 32;
constexpr int kRowParts = kTileTokens / 16, kColumnParts = kTileExperts / 8, kSteps = kDepth / 8;
constexpr int kWarpsPerBlock = 4, kBlocksPerMultiprocessor = 2;

struct Cut {
  int expert_tiles;
  int token_tiles;
  int stretches;
  int stretch;  // inputs in each
};

// Zeros stand in for all but the first `count` values. If kAligned, that is all of them or none.
template <class T, int kCount, bool kAligned>
__device__ __forceinline__ Vector<T, kCount> load_values(const T* from, int count) {
  if constexpr (kAligned) {
    Vector<uint4, kCount * sizeof(T) / kVectorBytes> bits = {};
#pragma unroll
    for (int i = 0; i < bits.kSize; ++i)
      if (count > 0) bits.at[i] = reinterpret_cast<const uint4*>(from)[i];
    return bit_cast<Vector<T, kCount>>(bits);
  } else {
    Vector<T, kCount> values = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (i < count) values.at[i] = from[i];
    return values;
  }
}

struct Terms {
  float high, low;
};

// The tensor cores drop what TF32 has no room for.
__device__ __forceinline__ Terms terms_of(float value) {
  const float high = __uint_as_float((__float_as_uint(value) + 0x1000) & 0xffffe000);
  return {high, value - high};
}

__device__ __forceinline__ void mma(float (&sums)[4], const float (&tokens)[4], float weight,
                                    float next_weight) {
  const auto a =
      bit_cast<Vector<uint32_t>>(Vector<float>{tokens[0], tokens[1], tokens[2], tokens[3]});
  cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(
      sums[0], sums[1], sums[2], sums[3], a.at[0], a.at[1], a.at[2], a.at[3],
      __float_as_uint(weight), __float_as_uint(next_weight), sums[0], sums[1], sums[2], sums[3]);
}

// Adds 16 tokens times kDepth inputs. The tensor cores round their sums towards zero, so they are
// given only short ones.
template <class T>
__device__ __forceinline__ void multiply(const Vector<T, 8> (&tokens)[2],
                                         const Vector<float> (&weights)[8],
                                         float (&sums)[kColumnParts][4]) {
  constexpr bool kTwoTerms = std::is_same_v<T, float>;
  float products[kColumnParts][4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    float high[4], low[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = tokens[i % 2].at[2 * step + i / 2];
      high[i] = kTwoTerms ? terms_of(value).high : value, low[i] = terms_of(value).low;
    }
#pragma unroll
    for (int part = 0; part < kColumnParts; ++part) {
      const Terms even = terms_of(weights[2 * step].at[part]),
                  odd = terms_of(weights[2 * step + 1].at[part]);
      if (kTwoTerms) mma(products[part], low, even.high, odd.high);
      mma(products[part], high, even.low, odd.low);
      mma(products[part], high, even.high, odd.high);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kColumnParts; ++i) sums[i / 4][i % 4] += products[i / 4][i % 4];
}

// Writes sums [stretches,T,E], of which the first has the bias.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarp, kBlocksPerMultiprocessor)
    router_kernel(const __grid_constant__ RouterTask task, Cut cut, float* all_sums) {
  const int hidden = task.gate.inputs, experts = task.gate.outputs;
  const int group = lane_index() / 4, quarter = lane_index() % 4;
  const unsigned item =
      __shfl_sync(kAllLanes, blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarp, 0);
  const int first_expert = item % cut.expert_tiles * kTileExperts;
  const int64_t first_token = int64_t{item / cut.expert_tiles % cut.token_tiles} * kTileTokens;
  const int stretch = item / cut.expert_tiles / cut.token_tiles;
  const int begin = stretch * cut.stretch, end = min(begin + cut.stretch, hidden);
  const int tokens = min(task.tokens - first_token, int64_t{kTileTokens});
  const int first_input = begin + 8 * quarter, my_expert = first_expert + 4 * group;
  const float* gate =
      static_cast<const float*>(task.gate.weight) + int64_t{first_input} * experts + my_expert;
  const T* x[2 * kRowParts];
#pragma unroll
  for (int i = 0; i < 2 * kRowParts; ++i) {
    x[i] = static_cast<const T*>(task.input) +
           (first_token + min(8 * i + group, tokens - 1)) * hidden + first_input;
  }
  await_inputs();
  admit_next_kernel();
  if (stretch >= cut.stretches) return;

  // Column c of part p is expert 4*c + p.
  float sums[kRowParts][kColumnParts][4] = {};
#pragma unroll 1
  for (int start = begin; start < end; start += kDepth, gate += kDepth * experts) {
    const int inputs = hidden - start - 8 * quarter;
    Vector<float> weights[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      weights[i] = load_values<float, 4, kAligned>(
          gate + i * experts, inputs > (kAligned ? 0 : i) ? experts - my_expert : 0);
    }
    Vector<T, 8> rows[kRowParts][2];
#pragma unroll
    for (int i = 0; i < 2 * kRowParts; x[i++] += kDepth)
      rows[i / 2][i % 2] = load_values<T, 8, kAligned>(x[i], inputs);
    // Two warps to a scheduler can hide the L2's latency, but not DRAM's.
    if (quarter == 0 && start + 2 * kDepth < end) {
      for (const T* row : x) prefetch(row + kDepth);
    }
#pragma unroll
    for (int part = 0; part < kRowParts; ++part) {
      if (part == 0 || 16 * part < tokens) multiply(rows[part], weights, sums[part]);
    }
  }

  const float* bias = stretch == 0 ? static_cast<const float*>(task.gate.bias) : nullptr;
  float* to = all_sums + (stretch * task.tokens + first_token) * experts;
#pragma unroll
  for (int column = 0; column < 2; ++column) {
    const int expert = first_expert + 8 * quarter + 4 * column;
    const auto addends = load_values<float, 4, false>(bias + expert, bias ? experts - expert : 0);
#pragma unroll
    for (int i = 0; i < 2 * kRowParts; ++i) {
      const int row = 8 * i + group;
      if (row >= tokens) break;
      Vector<float> values;
#pragma unroll
      for (int part = 0; part < kColumnParts; ++part) {
        values.at[part] = sums[i / 2][part][i % 2 * 2 + column] + addends.at[part];
        if (!kAligned && expert + part < experts)
          to[row * experts + expert + part] = values.at[part];
      }
      if (kAligned && expert < experts)
        *reinterpret_cast<Vector<float>*>(to + row * experts + expert) = values;
    }
  }
}

// kLanes lanes share a logit.
template <int kLanes>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarp)
    add_stretches_kernel(const float* sums, int stretches, int count, float* logits) {
  constexpr int kLogitsPerWarp = kWarp / kLanes;
  const int logit = (blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarp) * kLogitsPerWarp +
                    lane_index() % kLogitsPerWarp;
  await_inputs();
  admit_next_kernel();
  float sum = 0.0f;
#pragma unroll 8
  for (int stretch = lane_index() / kLogitsPerWarp; stretch < stretches; stretch += kLanes)
    sum += sums[stretch * count + min(logit, count - 1)];
#pragma unroll
  for (int step = kLogitsPerWarp; step < kWarp; step *= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, step);
  if (logit < count && lane_index() < kLogitsPerWarp) logits[logit] = sum;
}

// H is cut into as many stretches as fill the GPU once.
Cut cut_up(const Gpu& gpu, const RouterTask& task) {
  const int64_t expert_tiles = ceil_div(task.gate.outputs, kTileExperts),
                token_tiles = ceil_div(task.tokens, kTileTokens);
  const int64_t warps = gpu.multiprocessors() * kBlocksPerMultiprocessor * kWarpsPerBlock;
  const int64_t wanted = std::max<int64_t>(warps / (expert_tiles * token_tiles), 1);
  const int64_t stretch = round_up(ceil_div(task.gate.inputs, wanted), kDepth);
  return {int(expert_tiles), int(token_tiles), int(ceil_div(task.gate.inputs, stretch)),
          int(stretch)};
}

}  // namespace

void run(const RouterTask& task, Workspace& workspace, Queue queue) {
  if (task.tokens == 0) return;
  const int64_t hidden = task.gate.inputs, experts = task.gate.outputs;
  check_row_length("H", hidden);
  const Gpu gpu(queue);
  const Cut cut = cut_up(gpu, task);
  const int64_t count = task.tokens * experts;
  float* sums = cut.stretches > 1 ? allocate<float>(workspace, cut.stretches * count) : task.logits;

  const bool aligned = is_vector_aligned(task.input, 2 * hidden) &&
                       is_vector_aligned(task.gate.weight, experts * sizeof(float));
  const auto kernel = with_float_type(task.dtype, [&](auto element) {
    return aligned ? router_kernel<decltype(element), true>
                   : router_kernel<decltype(element), false>;
  });
  const int64_t warps = int64_t{cut.expert_tiles} * cut.token_tiles * cut.stretches;
  gpu.launch(kernel, {ceil_div(warps, kWarpsPerBlock), kWarpsPerBlock * kWarp}, task, cut, sums);
  if (cut.stretches == 1) return;

  const int lanes = cut.stretches > 64 && count <= 1024 ? kWarp : cut.stretches > 8 ? 4 : 1;
  const auto add = lanes == 1   ? add_stretches_kernel<1>
                   : lanes == 4 ? add_stretches_kernel<4>
                                : add_stretches_kernel<kWarp>;
  gpu.launch(add, {ceil_div(count * lanes, kWarpsPerBlock * kWarp), kWarpsPerBlock * kWarp}, sums,
             cut.stretches, int(count), task.logits);
}

}  // namespace moe::cuda
