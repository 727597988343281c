// The two matrix products of the expert FFN, cut into tiles.
//
// Weights are the tensor cores' M operand and tokens their N operand, so a tile's row count moves
// in steps of 8. Four warps compute a panel: two strips of 64 weight columns, for one row tile.
#pragma once

#include "cuda/elements.cuh"

namespace moe::cuda {

inline constexpr int kRowStep = 8;
inline constexpr int kFloat8RowStep = 64;  // with FP8 tokens, which are the M operand
inline constexpr int kStripColumns = 64;
inline constexpr int kStrips = 2;
inline constexpr int kPanelColumns = kStrips * kStripColumns;
inline constexpr int kPanelThreads = 4 * kWarp;
inline constexpr int kBlockDepth = 64;  // inputs in one pipeline stage
inline constexpr int kMmaDepth = 16;
inline constexpr int kMmaSteps = kBlockDepth / kMmaDepth;
inline constexpr int kSwizzleBytes = 128;  // one row of a tile in shared memory
inline constexpr int kHalvesPerVector = kVectorBytes / 2;

// Consecutive rows of one expert.
struct alignas(16) RowTile {
  int expert;
  int first_row;
  int rows;
  int finished_panels;  // of the first product; the second waits for them
};

struct RowTiling {
  int most;  // rows in a tile
  int step;
};

// Written on the GPU, since the host never learns how many rows each expert has.
struct alignas(16) Schedule {
  int row_tiles;
  int finished_panels;  // over all row tiles
  unsigned next_ticket;

  __device__ RowTile* tiles() { return reinterpret_cast<RowTile*>(this + 1); }
};

// Scratch memory may exceed the 2*R*(H+I) bytes of the two results by 16 MiB. This leaves some for
// the sort's histograms and the schedule.
inline constexpr int64_t kSpareBytes = 12 << 20;

// For each product, how many blocks of its FP8 input have a residual.
struct Residuals {
  int up;
  int down;
};

// 16-bit rows that start on 16-byte boundaries. Those read by cp.async are padded with zeros.
struct Rows {
  void* data;
  int64_t pitch;  // in elements
  float* scales;  // if given, each element is two FP8 values, and these are [rows, blocks]
  int residuals;  // this many blocks, from the first on, are each followed by their rounding errors

  MOE_INLINE int float8_blocks() const { return pitch / (kFloat8Block / 2); }  // with residuals
};

enum class Epilogue { kSwiglu, kSwigluOai, kLinear };

inline int bits_of(WeightFormat format) {
  return format == WeightFormat::kDense ? 16 : format == WeightFormat::kInt4 ? 4 : 8;
}

inline Epilogue epilogue_of(Activation activation) {
  return activation == Activation::kSwiglu ? Epilogue::kSwiglu : Epilogue::kSwigluOai;
}

struct Product {
  Projection weights;
  Epilogue epilogue;
  Rows input;
  const int* source_rows;  // optional: row r is read from input row source_rows[r]
  Rows output;

  MOE_INLINE int input_columns() const { return input.scales ? input.pitch : weights.inputs; }
  MOE_INLINE int blocks() const { return ceil_div(input_columns(), kBlockDepth); }
  MOE_INLINE int output_columns() const {
    return weights.outputs / (epilogue == Epilogue::kLinear ? 1 : 2);
  }
  MOE_INLINE int panels() const { return ceil_div(int(weights.outputs), kPanelColumns); }

  // A SwiGLU panel pairs a strip of gate columns with the matching strip of up columns.
  MOE_INLINE int strip_column(int panel, int strip) const {
    if (epilogue == Epilogue::kSwiglu)
      return panel * kStripColumns + strip * int(weights.outputs / 2);
    return (panel * kStrips + strip) * kStripColumns;
  }
};

// What the host knows of the rows. Only `rows` is a promise: the rest serves to choose tiles.
struct Workload {
  int64_t rows;            // at most
  double rows_per_expert;  // on average
  int top_k;               // rows that add up to one output
};

struct FfnProblem {
  int experts;
  Workload workload;
  int tile_rows;  // the most in a row tile
  Product up, down;
  bool output_overwrites_input;
  Schedule* schedule;

  int64_t most_row_tiles() const {
    return std::min<int64_t>(experts, workload.rows) + workload.rows / tile_rows;
  }
};

// Where vector `vector` of row `row` lies in a tile with the 128-byte swizzle.
__device__ __forceinline__ int swizzled(int row, int vector) {
  return row * kSwizzleBytes + (vector ^ (row % 8)) * kVectorBytes;
}

}  // namespace moe::cuda
