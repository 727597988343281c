// The router's GEMM, on the tensor cores and as accurate as float32.
//
// Each value is cut into as many bfloat16 terms as hold it exactly. Operands go straight from
// memory to registers: the order of a sum's terms is free, so each lane takes whole vectors.
//
// A logit is the sum over splits of H, of the sum over a split's pieces, of a piece's product. Both
// kernels add in that order, so with the same splits they give the same bits.
#include "cuda/mma_sync.cuh"
#include "cuda/routing/routing.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {
namespace {

constexpr int kMmaRows = 16, kMmaColumns = 8, kPieceK = 32;
constexpr int kRun = 8;  // a lane's consecutive inputs of a piece

struct Gate {
  const char* weights;
  const float* bias;
  int experts;
  int first_column;  // of the logits
  bool is_float32;
  bool is_k_major;
};

struct Parameters {
  const void* x;
  int hidden;
  Gate gates[2];  // the router's, and the shared expert's or an empty one
  int router_tiles, expert_tiles;
  int token_tiles;
  int pieces_each;  // in a split
  SplitLogits logits;
  PrefetchRange weights, next;

  __device__ const Gate& gate_of(int tile) const { return gates[tile >= router_tiles]; }
  __device__ int first_expert_of(int tile, int width) const {
    return tile < router_tiles ? tile * width : 0;
  }
  __device__ int end_piece_of(int split) const {
    return min((split + 1) * pieces_each, ceil_div(hidden, kPieceK));
  }
};

__device__ __forceinline__ int first_input_of(int piece) {
  return piece * kPieceK + lane_index() % 4 * kRun;
}

template <class T>
constexpr int kTermsOf = std::is_same_v<T, BFloat16> ? 1
                         : sizeof(T) == 2            ? 2
                                                     : 3;

// Returns the leading 8 bits of two values as a pair of bfloat16, and leaves them the rest.
__device__ __forceinline__ uint32_t take_term(float& even, float& odd) {
  const uint32_t low = __float_as_uint(even), high = __float_as_uint(odd);
  even -= __uint_as_float(low & 0xffff0000), odd -= __uint_as_float(high & 0xffff0000);
  return __byte_perm(low, high, 0x7632);
}

// A lane's part of 32 inputs by 8 * kParts experts. Column c of part p is expert kParts*c + p. Past
// the last expert or input it reads the last ones again, so its loads need no tests.
template <int kParts>
struct WeightPiece {
  float at[kRun][kParts];

  template <class T, bool kAligned>
  __device__ __forceinline__ void load(const Gate& gate, int hidden, int first_expert, int piece) {
    const int input = first_input_of(piece), expert = first_expert + lane_index() / 4 * kParts;
    if (gate.is_float32) return read<float, kAligned>(gate, hidden, input, expert);
    read<T, kAligned>(gate, hidden, input, expert);
  }

 private:
  template <class W, bool kAligned>
  __device__ __forceinline__ void read(const Gate& gate, int hidden, int input, int expert) {
    const W* weights = reinterpret_cast<const W*>(gate.weights);
    if constexpr (!kAligned) {
      const int input_step = gate.is_k_major ? 1 : gate.experts,
                expert_step = gate.is_k_major ? hidden : 1;
#pragma unroll
      for (int i = 0; i < kRun * kParts; ++i) {
        at[i / kParts][i % kParts] =
            weights[int64_t{min(input + i / kParts, hidden - 1)} * input_step +
                    int64_t{min(expert + i % kParts, gate.experts - 1)} * expert_step];
      }
    } else if (input = min(input, hidden - kRun); gate.is_k_major) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const auto run = load_vector<W, kRun>(
            weights + int64_t{min(expert + part, gate.experts - 1)} * hidden + input);
#pragma unroll
        for (int i = 0; i < kRun; ++i) at[i][part] = run.at[i];
      }
    } else {
      weights += int64_t{input} * gate.experts + min(expert, gate.experts - kParts);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const auto row = load_vector<W, kParts>(weights + unsigned(i * gate.experts));
#pragma unroll
        for (int part = 0; part < kParts; ++part) at[i][part] = row.at[part];
      }
    }
  }
};

// A lane's part of 16 tokens by 32 inputs. Rows past the last token repeat it.
template <class T>
struct TokenPiece {
  // As words, or the compiler gives each 16-bit value a register.
  using Words = Vector<uint32_t, kRun * sizeof(T) / 4>;
  Words rows[2];

  __device__ __forceinline__ uint32_t term(int index, int half, int pair) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return rows[half].at[pair];
    } else {
      const auto values = bit_cast<Vector<T, kRun>>(rows[half]);
      float even = values.at[2 * pair], odd = values.at[2 * pair + 1];
      for (int i = 0; i < index; ++i) take_term(even, odd);
      return take_term(even, odd);
    }
  }

  template <bool kAligned>
  __device__ __forceinline__ void load(const Parameters& p, unsigned first_token, int piece) {
    const int input = first_input_of(piece);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned token =
          min(first_token + 8 * half + lane_index() / 4, unsigned(p.logits.tokens) - 1);
      const T* row = static_cast<const T*>(p.x) + uint64_t{token} * unsigned(p.hidden);
      if constexpr (!kAligned) {
        rows[half] = bit_cast<Words>(load_values<T, kRun, false>(row + input, p.hidden - input));
      } else {
        rows[half] = load_values<uint32_t, Words::kSize, true>(
            reinterpret_cast<const uint32_t*>(row + input), p.hidden - input);
      }
    }
  }
};

// [part][2*half + i] is for token lane/4 + 8*half, and column 2*(lane%4) + i.
template <int kParts>
using Accumulators = float[kParts][4];

// A piece of weights as the tensor cores take it.
template <int kParts>
class WeightTerms {
 public:
  __device__ __forceinline__ explicit WeightTerms(const WeightPiece<kParts>& loaded) {
    WeightPiece<kParts> piece = loaded;
    uint32_t any_lower = 0;
#pragma unroll
    for (int i = 0; i < kTerms * kParts * kRun / 2; ++i) {
      const int term = i % kTerms, part = i / kTerms % kParts, pair = i / kTerms / kParts;
      terms_[term][part][pair] = take_term(piece.at[2 * pair][part], piece.at[2 * pair + 1][part]);
      if (term == 1) any_lower |= terms_[term][part][pair];
    }
    has_lower_terms_ = __any_sync(kAllLanes, any_lower);
  }

  // The tensor cores round their accumulators towards zero, so they are given only short sums.
  template <class T>
  __device__ __forceinline__ void add_product(const TokenPiece<T>& tokens,
                                              Accumulators<kParts>& accumulators) const {
    Accumulators<kParts> products = {};
    if (has_lower_terms_) multiply<2>(tokens, products), multiply<1>(tokens, products);
    multiply<0>(tokens, products);
#pragma unroll
    for (int i = 0; i < 4 * kParts; ++i) accumulators[i / 4][i % 4] += products[i / 4][i % 4];
  }

 private:
  static constexpr int kTerms = kTermsOf<float>;

  // One term of the weights, times each of the tokens' whose product float32 would notice.
  template <int kTerm, class T>
  __device__ __forceinline__ void multiply(const TokenPiece<T>& piece,
                                           Accumulators<kParts>& products) const {
    constexpr int kTokenTerms = kTermsOf<T> < kTerms - kTerm ? kTermsOf<T> : kTerms - kTerm;
#pragma unroll
    for (int i = 0; i < 2 * kTokenTerms; ++i) {
      const int term = i / 2, step = i % 2;
      uint32_t tokens[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) tokens[j] = piece.term(term, j % 2, 2 * step + j / 2);
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        mma<BFloat16>(products[part], tokens, terms_[kTerm][part] + 2 * step);
    }
  }

  uint32_t terms_[kTerms][kParts][kRun / 2];
  bool has_lower_terms_;  // most published routers are exact in bfloat16
};

// Calls use(row, expert, values) for each run of kParts experts that this lane has.
template <int kParts, class Use>
__device__ __forceinline__ void for_each_run(const Accumulators<kParts>& accumulators, Use use) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Vector<float, kParts> values;
#pragma unroll
    for (int part = 0; part < kParts; ++part) values.at[part] = accumulators[part][i];
    use(i / 2 * 8 + lane_index() / 4, (lane_index() % 4 * 2 + i % 2) * kParts, values);
  }
}

// The first split has the bias.
__device__ __forceinline__ float bias_of(const Gate& gate, int split, int expert) {
  return gate.bias && split == 0 && expert < gate.experts ? gate.bias[expert] : 0.0f;
}

constexpr int kShortParts = 2, kShortExperts = kShortParts * kMmaColumns;
constexpr int kMostPiecesSideBySide = 32, kLeastPieces = 8;
constexpr int kMostShortTurns = 448;  // of warps on a multiprocessor, beyond which larger tiles win

// For a short batch. A block has 16 experts and a split, with a warp for each piece, and takes
// every token_tiles-th 16 tokens.
template <class T>
__global__ void __launch_bounds__(kMostPiecesSideBySide* kWarp)
    short_router_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ float pieces[][kMmaRows * kShortExperts];
  const unsigned tile = blockIdx.x % p.expert_tiles, rest = blockIdx.x / p.expert_tiles;
  const int split = rest % p.logits.splits, warp = threadIdx.x / kWarp;
  const int piece = split * p.pieces_each + warp,
            count = p.end_piece_of(split) - split * p.pieces_each;
  const Gate& gate = p.gate_of(tile);
  const int first_expert = p.first_expert_of(tile, kShortExperts),
            expert = first_expert + threadIdx.x % kShortExperts;
  const int tokens = p.logits.tokens, token_step = p.token_tiles * kMmaRows;
  int first_token = rest / p.logits.splits * kMmaRows;
  if (threadIdx.x == 0) p.weights.fetch(blockIdx.x, gridDim.x);
  await_inputs();
  admit_next_kernel();

  TokenPiece<T> rows;
  WeightPiece<kShortParts> loaded;
  rows.template load<true>(p, first_token, piece);
  loaded.load<T, true>(gate, p.hidden, first_expert, piece);
  const WeightTerms weights(loaded);
  if (threadIdx.x == blockDim.x - 1) p.next.fetch(blockIdx.x, gridDim.x);
#pragma unroll 1
  while (true) {
    const int row_count = min(tokens - first_token, kMmaRows);
    Accumulators<kShortParts> products = {};
    weights.add_product(rows, products);
    for_each_run(products, [&](int row, int first, auto values) {
      if (row < row_count)
        *reinterpret_cast<decltype(values)*>(&pieces[warp][row * kShortExperts + first]) = values;
    });
    const bool is_last = first_token + token_step >= tokens;
    if (!is_last) rows.template load<true>(p, first_token + token_step, piece);
    __syncthreads();

#pragma unroll 1
    for (int i = threadIdx.x;
         i < row_count * kShortExperts && expert < round_up(gate.experts, SplitLogits::kPerVector);
         i += blockDim.x) {
      const float bias = bias_of(gate, split, expert);
      float sum = 0.0f;
#pragma unroll 4
      for (int j = 0; j < count; ++j) sum += pieces[j][i];
      p.logits.row(split, first_token + i / kShortExperts)[gate.first_column + expert] = sum + bias;
    }
    if (is_last) return;
    first_token += token_step;
    __syncthreads();
  }
}

constexpr int kLongParts = SplitLogits::kPerVector, kLongWarps = 4, kLongBlocks = 2;
template <class T>
constexpr int kLongRowParts = sizeof(T) == 2 ? 4 : 2;

// So many expert tiles take the same tokens, so that a block's warps share both operands in the L1.
MOE_INLINE int tiles_side_by_side(int expert_tiles) {
  return ceil_div(expert_tiles, ceil_div(expert_tiles, 4));
}

// For a long batch. A warp has 32 or 64 tokens, 32 experts and a split.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kLongWarps* kWarp, kLongBlocks)
    long_router_kernel(const __grid_constant__ Parameters p) {
  constexpr int kRowParts = kLongRowParts<T>;
  const unsigned across = tiles_side_by_side(p.expert_tiles);
  const unsigned item = uniform(blockIdx.x * kLongWarps + threadIdx.x / kWarp);
  const unsigned rest = item / across / p.token_tiles,
                 first_token = item / across % p.token_tiles * kRowParts * kMmaRows;
  const int split = rest % p.logits.splits, tile = rest / p.logits.splits * across + item % across;
  if (threadIdx.x == 0) p.weights.fetch(blockIdx.x, gridDim.x);
  await_inputs();
  admit_next_kernel();
  if (tile >= p.expert_tiles) return;

  const Gate& gate = p.gate_of(tile);
  const int first_expert = p.first_expert_of(tile, kLongParts * kMmaColumns);
  Accumulators<kLongParts> accumulators[kRowParts] = {};
  const int end = p.end_piece_of(split);
#pragma unroll 1
  for (int piece = split * p.pieces_each; piece < end; ++piece) {
    TokenPiece<T> rows[kRowParts];
#pragma unroll
    for (int part = 0; part < kRowParts; ++part)
      rows[part].template load<kAligned>(p, first_token + part * kMmaRows, piece);
    WeightPiece<kLongParts> loaded;
    loaded.load<T, kAligned>(gate, p.hidden, first_expert, piece);
    // The other warps can hide the L2's latency, but not DRAM's.
    for (int row = lane_index(); piece % 2 == 0 && piece + 4 < end && row < kRowParts * kMmaRows;
         row += kWarp) {
      const uint64_t token = min(first_token + row, unsigned(p.logits.tokens) - 1);
      prefetch(static_cast<const T*>(p.x) + token * unsigned(p.hidden) + (piece + 4) * kPieceK);
    }
    const WeightTerms weights(loaded);
#pragma unroll
    for (int part = 0; part < kRowParts; ++part)
      weights.add_product(rows[part], accumulators[part]);
  }

#pragma unroll
  for (int part = 0; part < kRowParts; ++part) {
    for_each_run(accumulators[part], [&](int row, int first, Vector<float> values) {
      const int expert = first_expert + first;
      const unsigned token = first_token + part * kMmaRows + row;
      if (token >= p.logits.tokens || expert >= gate.experts) return;
#pragma unroll
      for (int i = 0; i < values.kSize; ++i) values.at[i] += bias_of(gate, split, expert + i);
      *reinterpret_cast<Vector<float>*>(p.logits.row(split, token) + gate.first_column + expert) =
          values;
    });
  }
}

__global__ void __launch_bounds__(RowGrid::kThreads)
    add_splits_kernel(SplitLogits from, float* logits, int experts, RowGrid grid) {
  await_inputs();
  admit_next_kernel();
  if (!grid.has_work()) return;
  const int first = grid.vector() * SplitLogits::kPerVector;
  const Vector<float> sum = from.sum(grid.token(), first);
#pragma unroll
  for (int i = 0; i < sum.kSize; ++i)
    if (first + i < experts) logits[grid.token() * experts + first + i] = sum.at[i];
}

// One expert's weights are a row, whatever their layout.
Gate gate_of(const RouterTask& task, int first_column) {
  const Projection& gate = task.gate;
  return {static_cast<const char*>(gate.weight),
          static_cast<const float*>(gate.bias),
          int(gate.outputs),
          first_column,
          task.gate_dtype == DType::kFloat32,
          gate.layout == WeightLayout::kNK || gate.outputs == 1};
}

bool is_aligned(const Gate& gate) {
  return is_vector_aligned(gate.weights, gate.is_k_major ? 0 : gate.experts * sizeof(float));
}

// In pieces. The last wave of blocks should be nearly full, and a split costs about 4 pieces' time.
int best_split_length(const Gpu& gpu, int64_t tiles, int pieces) {
  const auto cost = [&](int splits) {
    return ceil_div(tiles * splits, kLongWarps * kLongBlocks * gpu.multiprocessors()) *
           (ceil_div(pieces, splits) + 4);
  };
  int best = 1;
  for (int splits = 2; splits <= SplitLogits::kMostSplits; ++splits)
    best = cost(splits) < cost(best) ? splits : best;
  return ceil_div(pieces, best);
}

template <class T>
SplitLogits launch(const Gpu& gpu, const RouterTask& task,
                   const std::optional<RouterTask>& shared_gate, PrefetchRange next) {
  check_row_length("H", task.gate.inputs);
  const int hidden = task.gate.inputs, experts = task.gate.outputs;
  const int padded = round_up(experts, SplitLogits::kPerVector), pieces = ceil_div(hidden, kPieceK);
  Parameters p{
      task.input, hidden, {gate_of(task, 0), shared_gate ? gate_of(*shared_gate, padded) : Gate{}}};
  const auto cut_into_tiles = [&](int tile_tokens, int tile_experts) {
    p.router_tiles = ceil_div(experts, tile_experts);
    p.expert_tiles = p.router_tiles + shared_gate.has_value();
    p.token_tiles = ceil_div(task.tokens, tile_tokens);
    return int64_t{p.expert_tiles} * p.token_tiles;
  };
  const bool aligned =
      is_vector_aligned(task.input, 2 * hidden) && is_aligned(p.gates[0]) && is_aligned(p.gates[1]);

  // These splits depend on H alone. A long batch fills the GPU with fewer.
  p.pieces_each = std::max(kLeastPieces, ceil_div(pieces, SplitLogits::kMostSplits));
  int64_t tiles = cut_into_tiles(kMmaRows, kShortExperts);
  const bool is_short = aligned && p.pieces_each <= kMostPiecesSideBySide &&
                        tiles * pieces <= kMostShortTurns * gpu.multiprocessors();
  if (!is_short) {
    cut_into_tiles(kLongRowParts<T> * kMmaRows, kLongParts * kMmaColumns);
    tiles = int64_t{round_up(p.expert_tiles, tiles_side_by_side(p.expert_tiles))} * p.token_tiles;
    if (!task.batch_invariant) p.pieces_each = best_split_length(gpu, tiles, pieces);
  }

  const int splits = ceil_div(pieces, p.pieces_each);
  const int pitch = padded + (shared_gate ? SplitLogits::kPerVector : 0);
  const bool is_final = task.logits && splits == 1 && pitch == experts;
  p.logits = {is_final ? task.logits : gpu.allocate<float>(splits * task.tokens * pitch), splits,
              pitch, task.tokens};
  constexpr int64_t kMostBytesToPrefetch = 16 << 20;
  p.weights = {task.gate.weight, std::min(kMostBytesToPrefetch,
                                          task.gate.inputs * experts * size_of(task.gate_dtype))};
  p.next = next;
  if (is_short) {
    const unsigned warps = std::min(p.pieces_each, pieces);
    const int resident = gpu.multiprocessors() * (kMostPiecesSideBySide / warps);
    p.token_tiles = std::clamp(resident / (p.expert_tiles * splits), 1, p.token_tiles);
    gpu.launch(short_router_kernel<T>,
               {p.expert_tiles * p.token_tiles * splits, warps * kWarp,
                warps * kMmaRows * kShortExperts * sizeof(float)},
               p);
  } else {
    gpu.launch(aligned ? long_router_kernel<T, true> : long_router_kernel<T, false>,
               {ceil_div(tiles * splits, kLongWarps), kLongWarps * kWarp}, p);
  }
  return p.logits;
}

}  // namespace

SplitLogits enqueue_router_gemm(const Gpu& gpu, const RouterTask& task,
                                const std::optional<RouterTask>& shared_gate, PrefetchRange next) {
  return with_float_type(task.dtype, [&](auto element) {
    return launch<decltype(element)>(gpu, task, shared_gate, next);
  });
}

void enqueue(const Gpu& gpu, const RouterTask& task) {
  if (task.tokens == 0) return;
  const SplitLogits logits = enqueue_router_gemm(gpu, task, {}, {});
  if (logits.data == task.logits) return;
  const RowGrid grid(task.tokens, logits.pitch / SplitLogits::kPerVector);
  gpu.launch(add_splits_kernel, grid.grid(), logits, task.logits, task.gate.outputs, grid);
}

}  // namespace moe::cuda
