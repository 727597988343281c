// Cuts rows into blocks, and each block's two GEMMs into tiles of columns.
//
// No sum is ever split, so the bits depend neither on these cuts nor on who runs what.
#pragma once

#include <vector>

#include "cpu/pipeline.h"

namespace moe::cpu {

// With this many rows, multiplying by a weight takes about as long as fetching it.
constexpr int kBalancedRows = 16;

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
};

struct Tile {
  RowSpan block;
  int64_t wave_row;  // where the block's activations are
  bool is_down;
  Range columns;    // of I, or of H if `is_down`
  Range producers;  // the tiles that write those activations
  Range earlier;    // the previous block's tiles that add to the same columns
};

std::vector<RowSpan> cut_into_blocks(const std::vector<RowSpan>& spans);

// The tiles of `count` consecutive blocks. Each comes after all those that it depends on.
std::vector<Tile> plan_wave(const Pipeline& pipeline, const RowSpan* blocks, int64_t count,
                            int threads);

}  // namespace moe::cpu
