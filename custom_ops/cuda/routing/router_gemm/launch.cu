// The router's GEMM: the choice of a kernel, and of its tiles and splits.
#include "cuda/routing/router_gemm/portable_kernel.cuh"
#include "cuda/routing/router_gemm/short_kernel.cuh"
#include "cuda/routing/router_gemm/sm90/kernel.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {
namespace {

using namespace router;

constexpr int kMostTokensWithIdleMemory = 512;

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
  return {gate.weight,
          static_cast<const float*>(gate.bias),
          int(gate.outputs),
          first_column,
          task.gate_dtype == DType::kFloat32,
          gate.layout == WeightLayout::kNK || gate.outputs == 1};
}

class Launcher {
 public:
  Launcher(const Gpu& gpu, const RouterTask& task, const std::optional<RouterTask>& shared_gate,
           PrefetchRange next)
      : gpu_(gpu), task_(task), has_shared_gate_(shared_gate) {
    check_row_length("H", task.gate.inputs);
    const int padded = round_up(task.gate.outputs, SplitLogits::kPerVector);
    p_.x = task.input;
    p_.hidden = task.gate.inputs;
    p_.gates[0] = gate_of(task, 0);
    if (shared_gate) p_.gates[1] = gate_of(*shared_gate, padded);
    p_.pieces = ceil_div(p_.hidden, kPieceInputs);
    p_.split_pieces = split_pieces_for_any_batch();
    p_.logits.tokens = task.tokens;
    p_.logits.pitch = padded + has_shared_gate_ * SplitLogits::kPerVector;
    if (task.tokens <= kMostTokensWithIdleMemory) p_.next = next;
  }

  template <class T>
  SplitLogits launch() {
    const bool suits_hopper = path_name(gpu_.device()) == std::string_view("hopper") &&
                              sizeof(T) == 2 && task_.tokens <= INT32_MAX &&
                              is_aligned(kVectorBytes);
    // The short kernel starts sooner, but each of its tiles reads the tokens and the weights anew.
    const int most_short_tiles = gpu_.multiprocessors() * (suits_hopper ? 0.5 : 2);
    const bool suits_short =
        is_aligned(2 * p_.gates[0].element_bytes()) && p_.split_pieces <= kMostShortWarps;
    if (suits_short && (task_.tokens <= kShortTokens ||
                        cut_into_tiles(kWarpExperts, kShortTokens) <= most_short_tiles)) {
      launch_short<T>();
    } else if (suits_hopper) {
      launch_hopper();
    } else {
      launch_portable<T>();
    }
    return p_.logits;
  }

 private:
  template <class T>
  void launch_short() {
    const bool is_tiny = task_.tokens <= kMmaTokens;
    cut_into_tiles(kWarpExperts, kShortTokens);
    allocate_logits();
    const unsigned warps = std::clamp(p_.pieces, kLeastShortWarps, p_.split_pieces);
    const int resident = gpu_.multiprocessors() * (kMostShortWarps / warps);
    p_.token_tiles = std::clamp(resident / (p_.expert_tiles * p_.logits.splits), 1, p_.token_tiles);
    constexpr int64_t kMostBytesToPrefetch = 16 << 20;
    const int64_t bytes = p_.hidden * task_.gate.outputs * size_of(task_.gate_dtype);
    gpu_.launch(is_tiny ? short_router_kernel<T, kMmaTokens> : short_router_kernel<T, kShortTokens>,
                {p_.blocks(), warps * kWarp, warps * sizeof(ShortProducts<kShortTokens>)}, p_,
                PrefetchRange{task_.gate.weight, std::min(bytes, kMostBytesToPrefetch)});
  }

  void launch_hopper() {
    const int tile_tokens =
        plan_long_batch({sm90::kSmallRouterTile, sm90::kLargeRouterTile}, sm90::kRouterBlocks);
    sm90::launch_router(gpu_, p_, task_.dtype, tile_tokens);
  }

  template <class T>
  void launch_portable() {
    plan_long_batch({kPortableTokens}, kPortableBlocks<T>);
    gpu_.launch(portable_router_kernel<T>,
                {p_.blocks(), kLongThreads, 2 * sizeof(PortableStage<T>)}, p_);
  }

  // As many splits as suit the shortest batch. If the longest must have them too, their partial
  // sums should not move more bytes than its tokens do.
  int split_pieces_for_any_batch() const {
    constexpr int kLeastPieces = 4, kExpertsPerPiece = 16;
    const int pieces = std::max(kLeastPieces, ceil_div(p_.pieces, SplitLogits::kMostSplits));
    if (!task_.batch_invariant) return pieces;
    return std::max(pieces, std::min(p_.gates[0].experts / kExpertsPerPiece, kMostShortWarps));
  }

  // Takes the tile and the splits that should be quickest, and returns the tile's tokens.
  int plan_long_batch(std::initializer_list<int> tile_sizes, int resident_blocks) {
    struct {
      double time = INFINITY;
      int tile_tokens, split_pieces;
    } best;
    for (const int tile_tokens : tile_sizes) {
      for (int splits = 1; splits <= SplitLogits::kMostSplits; ++splits) {
        const int split_pieces =
            task_.batch_invariant ? p_.split_pieces : ceil_div(p_.pieces, splits);
        const double time = estimate_time(tile_tokens, split_pieces, resident_blocks);
        if (time < best.time) best = {time, tile_tokens, split_pieces};
      }
    }
    p_.split_pieces = best.split_pieces;
    cut_into_tiles(kLongExperts, best.tile_tokens);
    allocate_logits();
    return best.tile_tokens;
  }

  // The unit is what one more token adds to a piece's time. The constants were fitted on an H100.
  double estimate_time(int tile_tokens, int split_pieces, int resident_blocks) {
    constexpr double kTimeToCutWeights = 64, kInputsReadPerUnit = 4000, kSumsMovedPerUnit = 2000;
    const int splits = ceil_div(p_.pieces, split_pieces);
    const int64_t blocks = cut_into_tiles(kLongExperts, tile_tokens) * splits;
    // A multiprocessor with fewer blocks than it can hold is partly idle.
    const int64_t most = ceil_div(blocks, gpu_.multiprocessors());
    const double turns = (most + round_up(most, resident_blocks)) / 2.0;
    const double products = turns * (split_pieces + 1) * (tile_tokens + kTimeToCutWeights);
    const double partial_sums = splits > 1 ? splits * task_.tokens * p_.logits.pitch : 0;
    return std::max(products, task_.tokens * p_.hidden / kInputsReadPerUnit) +
           partial_sums / kSumsMovedPerUnit;
  }

  // Whether tokens are aligned vectors, and the weights can be read `load_bytes` at a time.
  bool is_aligned(int load_bytes) const {
    const auto fits = [&](const Gate& gate) {
      return is_vector_aligned(gate.weights, 0) && gate.row_bytes(p_.hidden) % load_bytes == 0;
    };
    return is_vector_aligned(p_.x, p_.hidden * sizeof(uint16_t)) && fits(p_.gates[0]) &&
           fits(p_.gates[1]);
  }

  int64_t cut_into_tiles(int experts, int tokens) {
    p_.router_tiles = ceil_div(p_.gates[0].experts, experts);
    p_.expert_tiles = p_.router_tiles + has_shared_gate_;
    p_.token_tiles = ceil_div(task_.tokens, tokens);
    return int64_t{p_.expert_tiles} * p_.token_tiles;
  }

  void allocate_logits() {
    SplitLogits& logits = p_.logits;
    logits.splits = ceil_div(p_.pieces, p_.split_pieces);
    const bool is_final = task_.logits && logits.splits == 1 && logits.pitch == task_.gate.outputs;
    logits.data = is_final ? task_.logits
                           : gpu_.allocate<float>(logits.splits * logits.tokens * logits.pitch);
  }

  const Gpu& gpu_;
  const RouterTask& task_;
  const bool has_shared_gate_;
  Problem p_ = {};
};

}  // namespace

SplitLogits enqueue_router_gemm(const Gpu& gpu, const RouterTask& task,
                                const std::optional<RouterTask>& shared_gate, PrefetchRange next) {
  Launcher launcher(gpu, task, shared_gate, next);
  return with_float_type(task.dtype,
                         [&](auto element) { return launcher.launch<decltype(element)>(); });
}

void enqueue(const Gpu& gpu, const RouterTask& task) {
  if (task.tokens == 0) return;
  const SplitLogits logits = enqueue_router_gemm(gpu, task, {}, {});
  if (logits.data == task.logits) return;
  const RowGrid grid(task.tokens, logits.pitch / SplitLogits::kPerVector);
  gpu.launch(add_splits_kernel, grid.grid(), logits, task.logits, task.gate.outputs, grid);
}

}  // namespace moe::cuda
