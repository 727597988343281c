// Chooses how an op runs: the instruction set by the CPU, the arithmetic by the weights' format,
// and the kernel and its cache blocking by the workload.
#pragma once

#include "cpu/kernels.h"

namespace moe::cpu {

// The best that this CPU can run, or those that FASTDEPLOY_MOE_CPU_PATH names. Every op that uses
// kernels starts here, and last_choice() then describes it.
const Kernels& choose_kernels();

// Adds the op's GEMMs to what last_choice() says.
void record_gemms(const ExpertWeights& weights, int64_t most_rows, bool batch_invariant,
                  int threads);

enum class Arithmetic {
  kFloat32,   // one float32 product a lane
  kBFloat16,  // two bfloat16 products a lane
  kInt16,     // two int16 products a lane, on inputs that are quantised in groups
};

constexpr Arithmetic choose_arithmetic(Isa isa, WeightFormat format, DType dtype) {
  if (dtype == DType::kFloat32) return Arithmetic::kFloat32;
  switch (format) {
    case WeightFormat::kInt8:
    case WeightFormat::kInt4:
    case WeightFormat::kMxfp4:
    case WeightFormat::kNvfp4:
      if (isa.has_int16_dot) return Arithmetic::kInt16;
      break;
    case WeightFormat::kDense:
    case WeightFormat::kFp8:
    case WeightFormat::kBlockFp8:
      break;
  }
  if (dtype == DType::kBFloat16 && isa.has_bfloat16_dot) return Arithmetic::kBFloat16;
  return Arithmetic::kFloat32;
}

// The kernels for [N,K] weights, from the fewest rows to the most. [K,N] has only one.
enum class NkKernel {
  kGemv,      // vectors run along K: the plainest stream, but in floats it sums in its own order
  kStreamed,  // weights go from memory straight into the micro-kernel
  kPacked,    // weights are rearranged and decoded into the L1 cache, once for all rows
};

// Dense weights have no GEMV. They stream while one micro-kernel holds all rows, and the L2 cache
// their whole inputs. Packing needs a micro-kernel's worth of rows.
MOE_INLINE constexpr NkKernel choose_dense_nk_kernel(Isa isa, int64_t rows, int64_t depth) {
  const int operands = isa.accumulators / kSpanLanes, spans = isa.lanes / kSpanLanes;
  const bool fits = rows <= operands * spans && rows * depth <= kMaxPackedInputs;
  return fits || rows < operands ? NkKernel::kStreamed : NkKernel::kPacked;
}

// The rest is for quantised weights, and `bits` is the size of a weight. The GEMV scales each row's
// sums at every step, so it stops paying sooner where steps are short or arithmetic is already the
// limit.
MOE_INLINE constexpr int most_gemv_rows(Isa isa, Arithmetic arithmetic, int bits) {
  if (isa.lanes >= 16) return bits == 4 ? 2 : 4;
  return arithmetic == Arithmetic::kInt16 ? 1 : 2;
}

// One vector of columns streams best. Two are needed if one chain of multiplications cannot keep
// up with memory, or if a broadcast is an instruction of its own.
MOE_INLINE constexpr int streamed_vectors(Isa isa, Arithmetic arithmetic) {
  return isa.lanes >= 16 && arithmetic == Arithmetic::kInt16 ? 1 : 2;
}

// As many as have registers for their accumulators beside the transposed weights.
MOE_INLINE constexpr int most_streamed_rows(Isa isa, Arithmetic arithmetic) {
  return (isa.lanes >= 16 ? 12 : 8) / streamed_vectors(isa, arithmetic);
}

MOE_INLINE constexpr NkKernel choose_nk_kernel(Isa isa, Arithmetic arithmetic, int bits,
                                               int64_t rows, bool batch_invariant) {
  const bool may_gemv = !batch_invariant || arithmetic == Arithmetic::kInt16;
  if (may_gemv && rows <= most_gemv_rows(isa, arithmetic, bits)) return NkKernel::kGemv;
  return rows <= most_streamed_rows(isa, arithmetic) ? NkKernel::kStreamed : NkKernel::kPacked;
}

// What a tile may hold of the L2 cache, and so a bound on its accumulators.
inline constexpr int kL2Bytes = 640 << 10;

// How a GEMM of so many rows is cut to fit the caches.
class Blocking {
 public:
  Blocking(const ExpertWeights& weights, const Projection& matrix, int64_t rows);

  int64_t most_columns() const;        // of a tile
  int k_block(int64_t columns) const;  // for a tile of that many

 private:
  int64_t kn_bytes_per_column(int depth) const;
  int least_kn_depth() const;

  WeightLayout layout_;
  int weight_bits_;
  int64_t rows_;
};

}  // namespace moe::cpu
