// Which decoder reads which weights. The build compiles the kernels for each that is named here.
#pragma once

#include "cuda/ffn/formats/dense.cuh"
#include "cuda/ffn/formats/fp4.cuh"
#include "cuda/ffn/formats/fp8.cuh"
#include "cuda/ffn/formats/integer.cuh"

namespace moe::cuda {

// Calls body(Decoder{}).
template <class T, class Body>
auto with_decoder(const ExpertWeights& weights, Body body) {
  const auto has_aligned_rows = [&](int element_bytes) {
    return is_vector_aligned(weights.up_gate.weight, weights.hidden() * element_bytes) &&
           is_vector_aligned(weights.down.weight, weights.width() * element_bytes);
  };
  const auto has_groups_of_32 = [](const Projection& p) {
    return p.group_size < std::min<int64_t>(p.inputs, kBlockK);
  };
  switch (weights.format) {
    case WeightFormat::kDense:
      return has_aligned_rows(2) ? body(Dense<T>{}) : body(DenseUnaligned<T>{});
    case WeightFormat::kInt8:
      return body(Int8<T>{});
    case WeightFormat::kInt4:
      if (weights.down.zero_point) return body(Int4WithZeroPoints<T>{});
      return has_groups_of_32(weights.up_gate) || has_groups_of_32(weights.down)
                 ? body(Int4InGroupsOf32<T>{})
                 : body(Int4<T>{});
    case WeightFormat::kMxfp4:
      return body(Mxfp4<T>{});
    case WeightFormat::kNvfp4:
      return body(Nvfp4<T>{});
    case WeightFormat::kFp8:
    case WeightFormat::kBlockFp8:
      return has_aligned_rows(1) ? body(Fp8<T>{}) : body(Fp8Unaligned<T>{});
  }
  __builtin_unreachable();
}

}  // namespace moe::cuda
