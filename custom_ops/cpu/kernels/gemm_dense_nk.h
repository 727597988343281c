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
    int streamed = rows;
    while (!streams(streamed, depth)) --streamed;
    return max(Streamed::scratch_bytes(depth, streamed), Packed::scratch_bytes(depth, rows));
  }

  static void multiply(const Gemm& gemm) {
    streams(gemm.rows, gemm.matrix.inputs) ? Streamed::multiply(gemm) : Packed::multiply(gemm);
  }

 private:
  static bool streams(int rows, int64_t depth) {
    return choose_dense_nk_kernel(kIsa, rows, depth) == NkKernel::kStreamed;
  }
};

}  // namespace
}  // namespace moe::cpu
