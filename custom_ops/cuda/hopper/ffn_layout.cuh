// What the warps of the Hopper FFN kernel share: its parameters and its shared memory.
#pragma once

#include "cuda/ffn/token_gather.cuh"
#include "cuda/hopper/panel_loader.cuh"

namespace moe::cuda::hopper {

// A block has two teams of four warps, which multiply the same tokens by a panel each, and then
// a warp for each team's weights and two for the tokens.
inline constexpr int kTeams = 2;
inline constexpr int kTeamWarps = kPanelThreads / kWarp;
inline constexpr int kTokenThreads = 2 * kWarp;
inline constexpr int kThreads = kTeams * (kPanelThreads + kWarp) + kTokenThreads;

// A warp's place among the teams. It comes from a shuffle, which tells the compiler that all lanes
// agree. Whatever depends on it can then live in uniform registers, and leave the others to the
// sums.
struct Member {
  int team;
  int warp;

  __device__ bool leads() const { return warp == 0; }
};

inline constexpr int kMostStages = 24;
inline constexpr int kQueuedTiles = 4;
inline constexpr int kSharedBytes = 227 << 10;
inline constexpr int kOutputSlots = 2;
inline constexpr int kOutputSlotBytes = kStrips * RowMap::kBoxBytes;

template <class Format>
inline constexpr bool kIsPlain = std::is_same_v<Format, Plain<typename Format::Element>>;

// As many sums as a thread's registers hold beside the weights or products that pass through them.
inline constexpr int kMostPlainRows = 192;
inline constexpr int kMostFloat8Rows = 2 * kFloat8RowStep;
template <class Format>
inline constexpr int kMostRows = kIsPlain<Format>              ? kMostPlainRows
                                 : kBlocksPerStage<Format> > 1 ? 64
                                 : Format::kFloat8Inputs       ? kMostFloat8Rows
                                                               : 160;

// Each thread starts with 168 registers. The loading warps keep as many as the teams can spare.
template <class Format>
inline constexpr uint32_t kLoaderRegisters = Format::kFloat8Inputs ? 72 : 56;
template <class Format>
inline constexpr uint32_t kTeamRegisters = (168 * (kTeams + 1) - kLoaderRegisters<Format>) / kTeams;

template <class Format>
__device__ __forceinline__ int token_stages_of(const Product& product) {
  return ceil_div(unsigned(product.blocks()), kBlocksPerStage<Format>);
}

// A residual meets the weights of the block before it.
template <class Format>
__device__ __forceinline__ int weight_stages_of(const Product& product) {
  return token_stages_of<Format>(product) - (Format::kFloat8Inputs ? product.input.residuals : 0);
}

enum Phase { kUp, kDown, kDone };

// A block's unit of work: neighbouring panels of one row tile, for one team or both.
struct Tile {
  int phase;
  int row_tile;
  int panels[kTeams];  // negative for a team that sits this one out; equal if they share one
  int expert;
  int first_row;
  int rows;

  __device__ int panel_of(int team) const { return team == 0 ? panels[0] : panels[1]; }
};

struct PhaseParameters {
  CUtensorMap weights;
  RowMap input;
  RowMap output;
  Product product;
  int across;  // tiles in a row tile
  int band;    // row tiles that take their turns together
};

struct Rings {
  int weight_stages;
  int token_stages;
  int token_block_bytes;
};

// Constants, since FP8 tokens leave the teams no time to compute addresses.
inline constexpr Rings kFloat8Rings{3, 5, kMostFloat8Rows * kSwizzleBytes};

struct Parameters {
  PhaseParameters phases[2];
  RowMap zeros;  // for the blocks that fill up a product's last stage
  Schedule* schedule;
  bool output_overwrites_input;
  int teams_per_tile;
  bool shares_lone_panels;  // rather than leave one team idle
  int stages_in_flight;     // for each team
  Rings rings;
  uint64_t weight_cache_hint;
};

// The registers that its warps can spare hold addresses.
template <class Format>
using Gather = TokenGather<kTokenThreads, kMostRows<Format>, (kLoaderRegisters<Format> - 32) / 2>;

struct alignas(kVectorBytes) Control {
  StageBarriers weights[kTeams][kMostStages];
  StageBarriers tokens[kMostStages];
  StageBarriers queue[kQueuedTiles];
  Tile tiles[kQueuedTiles];
};

// Stages come first, since the swizzle needs them on 1024-byte boundaries.
template <class Format>
class SharedMemory {
 public:
  using Addresses = typename Gather<Format>::Addresses;
  using Loader = PanelLoader<Format, kWarp>;
  static constexpr int kOutputBytes = kTeams * kOutputSlots * kOutputSlotBytes;
  static constexpr int kBytesForStages =
      kSharedBytes - kOutputBytes - sizeof(Control) - sizeof(Addresses);
  static constexpr int kBytesPerWeightStage = kTeams * (Loader::kBytes + Loader::kScalesBytes);
  static constexpr int kTokenScaleBytes =
      Format::kFloat8Inputs ? kMostRows<Format> * sizeof(float) : 0;

  static_assert(!Format::kFloat8Inputs ||
                kFloat8Rings.weight_stages * kBytesPerWeightStage +
                        kFloat8Rings.token_stages *
                            (kFloat8Rings.token_block_bytes + kTokenScaleBytes) <=
                    kBytesForStages);

  __device__ SharedMemory(char* base, const Parameters& parameters)
      : base_(base), rings_(Format::kFloat8Inputs ? Rings(kFloat8Rings) : parameters.rings) {}

  __device__ Control& control() const {
    return *reinterpret_cast<Control*>(base_ + kSharedBytes - sizeof(Control));
  }
  __device__ Addresses& token_addresses() const {
    return reinterpret_cast<Addresses*>(&control())[-1];
  }
  __device__ char* output(int team, int slot) const {
    return base_ + (team * kOutputSlots + slot) * kOutputSlotBytes;
  }
  __device__ char* tokens(int stage) const {
    return base_ + kOutputBytes + stage * kBlocksPerStage<Format> * rings_.token_block_bytes;
  }
  __device__ int token_block_bytes() const { return rings_.token_block_bytes; }
  __device__ char* strips(int team, int stage) const {
    return tokens(rings_.token_stages) + (stage * kTeams + team) * Loader::kBytes;
  }
  __device__ char* scales(int team, int stage) const {
    return strips(0, rings_.weight_stages) + (stage * kTeams + team) * Loader::kScalesBytes;
  }
  __device__ float* token_scales(int stage) const {
    return reinterpret_cast<float*>(scales(0, rings_.weight_stages) + stage * kTokenScaleBytes);
  }

  __device__ Pipe weight_pipe(int team) const {
    return {control().weights[team], rings_.weight_stages};
  }
  __device__ Pipe token_pipe() const { return {control().tokens, rings_.token_stages}; }

 private:
  char* base_;
  const Rings rings_;
};

}  // namespace moe::cuda::hopper
