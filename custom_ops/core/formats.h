// The weight formats, one record each. Each back end has a decoder for each, in a switch that the
// compiler checks.
#pragma once

#include <optional>

#include "core/scalar.h"
#include "core/tensor.h"

namespace moe {

enum class WeightFormat { kDense, kInt8, kInt4, kBlockFp8 };

// How a matrix with K inputs and N outputs lies in memory: [K,N] or [N,K].
enum class WeightLayout { kKN, kNK };

enum class ScaleLayout {
  kNone,
  kGroups,  // [E,ceil(K/g),N], or [E,N] for one scale a column
  kBlocks,  // [E,ceil(N/128),ceil(K/128)]
};

// An absent dtype is that of the activations.
struct FormatInfo {
  const char* name;  // its quant_method
  int bits;
  std::optional<DType> dtype;
  std::optional<WeightLayout> layout;  // absent if the caller chooses
  int columns_per_row;                 // the stored shape is [E, N / columns_per_row, K]
  int size_multiple;                   // of K and N
  ScaleLayout scales;
  std::optional<DType> scale_dtype;
};

// Past the last format, the name is null.
constexpr FormatInfo describe(WeightFormat format) {
  using L = WeightLayout;
  using S = ScaleLayout;
  switch (format) {
    case WeightFormat::kDense:
      return {"none", 16, {}, {}, 1, 1, S::kNone, {}};
    // As paddle.nn.quant.weight_quantize writes them, interleaved in runs of 64 inputs.
    case WeightFormat::kInt8:
      return {"weight_only_int8", 8, DType::kInt8, L::kNK, 1, 64, S::kGroups, {}};
    case WeightFormat::kInt4:
      return {"weight_only_int4", 4, DType::kInt8, L::kNK, 2, 64, S::kGroups, {}};
    case WeightFormat::kBlockFp8:
      return {"block_wise_fp8", 8, DType::kFloat8, L::kNK, 1, 1, S::kBlocks, DType::kFloat32};
  }
  return {};
}

}  // namespace moe
