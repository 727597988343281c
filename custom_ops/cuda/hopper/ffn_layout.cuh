// What the warps of the Hopper FFN kernel share: its parameters and its shared memory.
#pragma once

#include "cuda/ffn/token_gather.cuh"
#include "cuda/hopper/pipe.cuh"
#include "cuda/hopper/tensor_maps.cuh"

namespace moe::cuda::hopper {

// A block has two teams of four warps, which multiply the same tokens by a panel each, and then
// a warp for each team's weights and two for the tokens.
inline constexpr int kTeams = 2;
inline constexpr int kTeamWarps = kPanelThreads / kWarp;
inline constexpr int kTokenThreads = 2 * kWarp;
inline constexpr int kThreads = kTeams * (kPanelThreads + kWarp) + kTokenThreads;

inline constexpr int kMostStages = 24;
inline constexpr int kQueuedTiles = 4;
inline constexpr int kSharedBytes = 227 << 10;
inline constexpr int kOutputSlots = 2;
inline constexpr int kOutputSlotBytes = kStrips * RowMap::kBoxBytes;

template <class Format>
inline constexpr bool kIsPlain = std::is_same_v<Format, Plain<typename Format::Element>>;

#ifndef MOST_ROWS
#define MOST_ROWS 192
#endif
// As many sums as a thread's registers hold beside the weights that pass through them.
template <class Format>
inline constexpr int kMostRows = kIsPlain<Format> ? MOST_ROWS : 160;

enum Phase { kUp, kDown, kDone };

// A block's unit of work: neighbouring panels of one row tile, for one team or both.
struct Tile {
  int phase;
  int row_tile;
  int panels[kTeams];  // negative for a team that sits this one out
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
  int teams;  // that share a tile
  int across;  // tiles in a row tile
  int stages_in_flight;  // for each team
  int band;  // row tiles that take their turns together, so that their weights are read once
};

struct Parameters {
  PhaseParameters phases[2];
  Schedule* schedule;
  bool output_overwrites_input;
  int weight_stages;
  int token_stages;
  int token_stage_bytes;
  uint64_t weight_cache_hint;
  uint64_t output_cache_hint;
  int flags, lead_a, lead_b;
};
enum { kTmaTokens = 1, kOrder = 2, kLagRelease = 4, kNoStore = 8, kNoEpilogue = 16 };

using Gather = TokenGather<kTokenThreads, MOST_ROWS>;

struct Control {
  Gather::Addresses token_addresses;
  StageBarriers weights[kTeams][kMostStages];
  StageBarriers tokens[kMostStages];
  StageBarriers queue[kQueuedTiles];
  Tile tiles[kQueuedTiles];
};

// Stages come first, since the swizzle needs them on 1024-byte boundaries.
template <class Format>
class SharedMemory {
 public:
  static constexpr int kWeightStageBytes = kStrips * Format::kStripBytes;
  static constexpr int kScaleStageBytes = Format::kScaled ? kStrips * kScaleBytes : 0;
  static constexpr int kOutputBytes = kTeams * kOutputSlots * kOutputSlotBytes;
  static constexpr int kBytesForStages = kSharedBytes - kOutputBytes - sizeof(Control);
  static constexpr int kBytesPerWeightStage = kTeams * (kWeightStageBytes + kScaleStageBytes);
  static_assert(kWeightStageBytes % 1024 == 0);

  __device__ SharedMemory(char* base, const Parameters& parameters) : base_(base), p_(parameters) {}

  __device__ Control& control() const {
    return *reinterpret_cast<Control*>(base_ + kSharedBytes - sizeof(Control));
  }
  __device__ char* output(int team, int slot) const {
    return base_ + (team * kOutputSlots + slot) * kOutputSlotBytes;
  }
  __device__ char* tokens(int stage) const { return base_ + kOutputBytes + stage * p_.token_stage_bytes; }
  __device__ char* strip(int team, int stage, int strip) const {
    return tokens(p_.token_stages) + (stage * kTeams + team) * kWeightStageBytes + strip * Format::kStripBytes;
  }
  __device__ char* scales(int team, int stage, int strip_index) const {
    return strip(0, p_.weight_stages, 0) + (stage * kTeams + team) * kScaleStageBytes + strip_index * kScaleBytes;
  }

  __device__ Pipe weight_pipe(int team) const { return {control().weights[team], p_.weight_stages}; }
  __device__ Pipe token_pipe() const { return {control().tokens, p_.token_stages}; }

 private:
  char* base_;
  const Parameters& p_;
};

}  // namespace moe::cuda::hopper
