// The single-threaded, vectorised kernels, as one table for each instruction set.
#pragma once

#include "core/tasks.h"

namespace moe::cpu {

inline constexpr int kCacheLine = 64;

// Every path's panels divide this, so a tile of columns that is a multiple of it has no tail.
inline constexpr int kColumnUnit = 64;
inline constexpr int kMaxBlockRows = 192;

// Shuffles are cheapest within a span of 128 bits, and a load can repeat one for nothing.
inline constexpr int kSpanLanes = 4;

// Limits on Gemm::k_block, for [K,N] and for [N,K] weights.
inline constexpr int kMaxKnDepth = 128;
inline constexpr int kNkDepthUnit = 512;  // k_block is a multiple
inline constexpr int kMaxNkDepth = 8192;
inline constexpr int kMaxPackedInputs = 256 << 10;  // with [N,K]: rows times k_block

struct Interval {
  int64_t first;
  int count;
};

// One tile: some rows of one expert times a range of its matrix's columns, plus the bias.
struct Gemm {
  const ExpertWeights& weights;
  const Projection& matrix;
  int expert;
  int rows;                   // at most kMaxBlockRows
  const void* const* inputs;  // [rows], each of K values
  int halves;                 // 2 takes the same range from both halves of the matrix
  int64_t first_column;       // a multiple of kColumnUnit
  int columns;                // in each half
  int k_block;                // how much of K to take at a time, across all columns
  float* accumulators;        // out
  void* scratch;              // of Kernels::scratch_bytes
  // [rows]: where the caller will put what it makes of each row, so that it can be prefetched.
  void* const* results;
  int64_t result_bytes;
  bool batch_invariant;

  // In the order of the micro-kernels: [halves, units of columns, rows, kColumnUnit].
  MOE_INLINE float* accumulators_at(int row, int half, unsigned column) const {
    const int unit = half * ceil_div(columns, kColumnUnit) + column / kColumnUnit;
    return accumulators + (unit * rows + row) * kColumnUnit + column % kColumnUnit;
  }
  MOE_INLINE int64_t column_of(int half, int64_t offset) const {
    return half * (matrix.outputs / 2) + first_column + offset;
  }
  // For dense [N,K] weights.
  template <class T>
  MOE_INLINE const T* weight_at(int half, int column, int64_t k) const {
    return static_cast<const T*>(matrix.weight) +
           (expert * matrix.outputs + column_of(half, column)) * matrix.inputs + k;
  }
  // The K block that follows. After the last, it is empty.
  MOE_INLINE Interval block_after(Interval block) const {
    const int64_t first = block.first + block.count, left = matrix.inputs - first;
    return {first, static_cast<int>(left < k_block ? left : k_block)};
  }
};

// One term of a token's output: result = earlier + weight * (a row of a GEMM).
struct Term {
  int row;
  float weight;
  const void* earlier;  // optional
  DType earlier_dtype;
  void* result;  // may be `earlier`
  DType result_dtype;
};

// What the choice of kernels needs to know of an instruction set.
struct Isa {
  int lanes;         // of 32 bits
  int accumulators;  // the vectors that a micro-kernel keeps in registers
  // Whether an instruction multiplies two such values in each lane, and adds the products.
  bool has_bfloat16_dot;
  bool has_int16_dot;
};

struct Kernels {
  Isa isa;
  void (*route)(const RouteTask& task, int64_t first_token, int64_t end_token);
  void (*reduce)(const ReduceTask& task, int64_t token);
  void (*quantize)(const DispatchTask& task, int64_t token, int expert, int64_t row);
  void (*widen)(const void* from, DType dtype, int64_t count, float* to);  // fills whole vectors
  size_t (*scratch_bytes)(const ExpertWeights& weights, int rows, size_t accumulator_bytes);
  void (*multiply)(const Gemm& gemm);
  void (*activate)(const Gemm& gemm);  // from the first GEMM's accumulators to its `results`
  void (*add_term)(const Gemm& gemm, const Term& term);
};

extern const Kernels kPlainKernels, kAvx2Kernels, kAvx512Bf16Kernels, kNeonKernels,
    kNeonBf16Kernels;

}  // namespace moe::cpu
