// The single-threaded, vectorised kernels, as one table for each instruction set.
#pragma once

#include "core/tasks.h"

namespace moe::cpu {

inline constexpr int kCacheLine = 64;

// Every path's panels divide this, so a strip of columns that is a multiple of it has no tail.
inline constexpr int kColumnUnit = 64;
inline constexpr int kMaxBlockRows = 192;
inline constexpr int kMaxSlabDepth = 128;

// Some rows of one expert times a strip of its matrix's columns, plus the bias.
struct Product {
  const ExpertWeights& weights;
  const Projection& matrix;
  int expert;
  int rows;                   // at most kMaxBlockRows
  const void* const* inputs;  // [rows], each of K values
  int halves;                 // 2 takes the same strip from both halves of the matrix
  int64_t first_column;       // a multiple of kColumnUnit
  int columns;                // in each half
  int slab_depth;             // how many rows of unquantised weights to take at a time
  float* sums;                // out
  void* scratch;              // of Kernels::scratch_bytes
  // [rows]: where the caller will put what it makes of each row's sums, so that it can be fetched.
  void* const* results;
  int64_t result_bytes;

  // The sums lie in the order that tiles visit them: [halves, units of columns, rows, kColumnUnit].
  MOE_INLINE float* sums_at(int row, int half, unsigned column) const {
    const int unit = half * ceil_div(columns, kColumnUnit) + column / kColumnUnit;
    return sums + (unit * rows + row) * kColumnUnit + column % kColumnUnit;
  }
  MOE_INLINE int64_t column_of(int half, int64_t offset) const {
    return half * (matrix.outputs / 2) + first_column + offset;
  }
};

// One term of a token's output: result = earlier + weight * (a row of a product).
struct Term {
  int row;
  float weight;
  const void* earlier;  // optional
  DType earlier_dtype;
  void* result;  // may be `earlier`
  DType result_dtype;
};

struct Kernels {
  void (*route)(const RouteTask& task, int64_t first_token, int64_t end_token);
  void (*reduce)(const ReduceTask& task, int64_t token);
  void (*quantize)(const DispatchTask& task, int64_t token, int expert, int64_t row);
  void (*widen)(const void* from, DType dtype, int64_t count, float* to);  // fills whole vectors
  size_t (*scratch_bytes)(const ExpertWeights& weights, int rows);
  void (*multiply)(const Product& product);
  void (*activate)(const Product& product);  // from the first product's sums to its `results`
  void (*add_term)(const Product& product, const Term& term);
};

extern const Kernels kPlainKernels, kAvx2Kernels, kAvx512Bf16Kernels, kNeonKernels,
    kNeonBf16Kernels;

// The best that this CPU can run, or those that FASTDEPLOY_MOE_CPU_PATH names.
const Kernels& current_kernels();

}  // namespace moe::cpu
