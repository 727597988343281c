// The two GEMMs of the expert FFN, cut into tiles.
//
// Weights are the tensor cores' M operand and tokens their N operand, so a tile's row count moves
// in steps of 8. A strip is 64 weight columns, and a panel is two strips. A k-block is 64 inputs.
#pragma once

#include "cuda/elements.cuh"

namespace moe::cuda {

inline constexpr int kRowStep = 8;
inline constexpr int kFp8RowStep = 64;  // with FP8 tokens, which are the M operand
inline constexpr int kStripColumns = 64;
inline constexpr int kStrips = 2;
inline constexpr int kPanelColumns = kStrips * kStripColumns;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarp;
inline constexpr int kBlockK = 64;
inline constexpr int kMmaK = 16;
inline constexpr int kMmaSteps = kBlockK / kMmaK;
inline constexpr int kSwizzleBytes = 128;  // one row of a tile in shared memory
inline constexpr int kHalvesPerVector = kVectorBytes / 2;

// Consecutive rows of one expert.
struct alignas(16) RowTile {
  int expert;
  int first_row;
  int rows;
  int finished_panels;  // of the first GEMM; the second waits for them
};

struct RowTiling {
  int most;  // rows in a tile
  int step;
  int shared_rows;  // the shared expert's tiles come first

  MOE_INLINE int shared_tiles() const { return ceil_div(unsigned(shared_rows), unsigned(most)); }
};

// Written on the GPU, since the host never learns how many rows each expert has.
struct alignas(16) Schedule {
  int routed_tiles;
  int finished_panels;  // over all row tiles
  unsigned next_ticket;

  __device__ RowTile* tiles() { return reinterpret_cast<RowTile*>(this + 1); }
};

// Scratch memory may exceed the 2*R*(H+I) bytes of the two results by 16 MiB. This leaves some for
// the sort's histograms and the schedule.
inline constexpr int64_t kSpareBytes = 12 << 20;

// Rows that start on 16-byte boundaries. Those read by cp.async are padded with zeros.
struct Rows {
  char* data;
  int64_t count;
  int64_t pitch;      // in bytes
  float* fp8_scales;  // [count, pitch / 128] if the rows are FP8; else they are 16-bit

  template <class T = char>
  MOE_INLINE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * pitch);
  }
  MOE_INLINE int fp8_blocks() const { return pitch / kFloat8Block; }
  MOE_INLINE float& fp8_scale(int64_t row, int block) const {
    return fp8_scales[row * fp8_blocks() + block];
  }
};

inline constexpr int kRowScalesPadding = 32;  // they may be read so far past the last row

struct Gemm {
  Projection weights;
  bool activates;  // as the first GEMM does
  Activation activation;
  Rows input;
  Rows output;
  const int* source_rows;   // optional: row r is read from input row source_rows[r]
  const float* row_scales;  // optional: row r is multiplied by row_scales[r]

  MOE_INLINE int input_bytes() const { return input.fp8_scales ? input.pitch : 2 * weights.inputs; }
  // FP8 tokens have 128 inputs to a k-block.
  MOE_INLINE int k_blocks() const { return ceil_div(unsigned(input_bytes()), kSwizzleBytes); }
  MOE_INLINE int panels() const { return ceil_div(unsigned(weights.outputs), kPanelColumns); }

  MOE_INLINE bool is_gated() const {
    return activates && activation.layout != GateLayout::kUngated;
  }
  MOE_INLINE int output_columns() const { return int(weights.outputs) >> is_gated(); }
  MOE_INLINE int outputs_per_panel() const { return kPanelColumns >> is_gated(); }

  // With halves, a panel pairs a strip of gate columns with the matching strip of up columns.
  MOE_INLINE int strip_column(int panel, int strip) const {
    if (activates && activation.layout == GateLayout::kHalves)
      return panel * kStripColumns + strip * int(weights.outputs / 2);
    return (panel * kStrips + strip) * kStripColumns;
  }
};

// A stack of experts from its input to its output.
struct GemmPair {
  int experts = 0;
  Gemm up = {}, down = {};

  GemmPair() = default;
  GemmPair(const ExpertWeights& weights, Rows input, Rows activated, Rows output)
      : experts(weights.experts),
        up{weights.up_gate, true, weights.activation, input, activated},
        down{weights.down, false, {}, activated, output} {}
};

// What the host knows of the rows. `rows_per_expert` is a guess, and only serves to choose tiles.
struct Workload {
  int64_t tokens;
  int top_k;
  double rows_per_expert;
  bool batch_invariant;
  bool has_gaps;      // most rows may belong to no expert
  const void* input;  // for its alignment

  int64_t rows() const { return tokens * top_k; }
};

struct GroupedProblem {
  Workload workload;
  RowTiling tiling;
  GemmPair routed;
  GemmPair shared;  // has no experts if there is none
  bool output_overwrites_input;
  Schedule* schedule;

  int64_t most_routed_tiles() const {
    return std::min<int64_t>(routed.experts, workload.rows()) + workload.rows() / tiling.most;
  }
};

// Of one expert.
inline int64_t matrix_bytes(WeightFormat format, const Projection& p) {
  const FormatInfo info = describe(format);
  return round_up(p.inputs, info.interleaved ? kInterleavedRun : 1) * p.outputs * info.bits / 8;
}

// Calls body(integral_constant<n>) for the least multiple n of kStep that holds `rows`.
template <int kStep, int kHighest, int kLowest = kStep, class Body>
__device__ __forceinline__ void with_row_count(int rows, Body&& body) {
  if constexpr (kLowest == kHighest) {
    body(std::integral_constant<int, kLowest>{});
  } else {
    constexpr int kMiddle = (kLowest + kHighest) / (2 * kStep) * kStep;
    if (rows <= kMiddle) {
      with_row_count<kStep, kMiddle, kLowest>(rows, body);
    } else {
      with_row_count<kStep, kHighest, kMiddle + kStep>(rows, body);
    }
  }
}

// Where vector `vector` of row `row` lies in a tile with the 128-byte swizzle.
__device__ __forceinline__ int swizzled(int row, int vector) {
  return row * kSwizzleBytes + (vector ^ (row % 8)) * kVectorBytes;
}

__device__ __forceinline__ int warp_of_group() { return threadIdx.x / kWarp % kWarpgroupWarps; }

}  // namespace moe::cuda
