// The GEMM with dense weights that lie as [N,K]. Its two kernels give the same bits.
#pragma once

#include "cpu/kernels/dense_packed.h"
#include "cpu/kernels/dense_streamed.h"

namespace moe::cpu {
namespace {

template <class T, class Math>
class GemmDenseNk {
  using Streamed = DenseStreamed<T, Math>;
  using Packed = DensePacked<T, Math>;

 public:
  static size_t scratch_bytes(int64_t depth, int rows, size_t) {
    return max(Streamed::scratch_bytes(depth, min(rows, most_dense_streamed_rows(kIsa))),
               Packed::scratch_bytes(depth, rows));
  }

  static void multiply(const Gemm& gemm) {
    const bool streams = choose_dense_nk_kernel(kIsa, gemm.rows) == NkKernel::kStreamed;
    streams ? Streamed::multiply(gemm) : Packed::multiply(gemm);
  }
};

}  // namespace
}  // namespace moe::cpu
