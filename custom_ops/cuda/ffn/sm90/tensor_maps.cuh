// The TMA descriptions of weights and rows.
#pragma once

#include <cuda.h>

#include "cuda/ffn/formats/strip.cuh"

namespace moe::cuda::sm90 {

// Coordinates are (byte, row, expert). Boxes that reach past an expert's matrix are filled with
// zeros.
CUtensorMap map_weights(const void* data, int experts, ByteMatrix matrix, int box_rows,
                        int box_bytes, bool k_major);

// Boxes 128 bytes wide, whose height can be cut short at run time, which TMA does not offer as
// such. The map starts a box's height before the rows, and has the row stride on two axes. A box is
// pushed off the end of the first, and moved to its place along the second.
//
// That start may not be mapped memory, and TMA touches it for a box that lies wholly outside the
// map. So every box must keep at least one element.
struct RowMap {
  static constexpr int kBoxRows = 32;
  static constexpr int kBoxBytes = kBoxRows * kSwizzleBytes;

  struct Coordinates {
    int byte, overhang, end_row;
  };

  CUtensorMap map;

  RowMap() = default;
  RowMap(const Rows& rows, int64_t row_bytes);

  // Boxes past the first column read zeros from this one.
  static RowMap zeros(const void* any_mapped_address);

  static __device__ Coordinates box(int byte, int first_row, int rows_left) {
    const int rows = min(rows_left, kBoxRows);
    return {byte, kBoxRows - rows, first_row + rows};
  }
};

}  // namespace moe::cuda::sm90
