// How wide a strip of a matrix one thread takes, and how many of its rows, a slab, at a time.
//
// Whole rows stream far better than parts of rows, so width comes first and depth gets the rest.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"

namespace moe::cpu {

// What a strip may hold of each cache: its sums, the slab in use and the slab being fetched.
inline constexpr int kL1Bytes = 48 << 10;
inline constexpr int kL2Bytes = 640 << 10;

struct Blocking {
  int64_t rows;  // of tokens
  int weight_bytes;

  int64_t bytes_per_column(int depth) const {
    return rows * sizeof(float) + 2 * depth * weight_bytes;
  }

  // Every slab loads and stores all the sums, which a thinner one than this could not hide.
  int least_depth() const {
    return rows <= 2 ? 2 : rows <= 16 ? 16 : rows < 64 ? 32 : kMaxSlabDepth;
  }

  int64_t most_columns() const { return kL2Bytes / bytes_per_column(least_depth()); }

  int slab_depth(int64_t columns) const {
    const auto deepest = [&](int least, int most, int64_t bytes) {
      while (most > least && columns * bytes_per_column(most) > bytes) most /= 2;
      return most;
    };
    // Memory gives its full rate only to a product that works wholly in the L1 cache.
    const int in_l1 = deepest(2, 64, std::min<int64_t>(kL1Bytes, (rows + 1) * kL1Bytes / 4));
    return in_l1 >= rows ? in_l1 : deepest(least_depth(), rows < 64 ? 64 : kMaxSlabDepth, kL2Bytes);
  }
};

}  // namespace moe::cpu
