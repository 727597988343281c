// The weight formats, one record each. Each back end has a decoder for each, in a switch that the
// compiler checks.
#pragma once

#include <optional>

#include "core/scalar.h"
#include "core/tensor.h"

namespace moe {

enum class WeightFormat { kDense, kInt8, kInt4, kMxfp4, kNvfp4, kFp8, kBlockFp8 };

// How a matrix with K inputs and N outputs lies in memory: [K,N] or [N,K].
enum class WeightLayout { kKN, kNK };

// The shapes that a format's scale may have.
enum class ScaleLayout {
  kNone,
  kGroups,           // [E,ceil(K/g),N] for a g from `least_group` to 128, or [E,N]
  kFixedGroups,      // [E,K/g,N] with g = `least_group`
  kBlocks,           // [E,ceil(N/128),ceil(K/128)]
  kBlocksOrColumns,  // that, or any shape of ColumnScales
};

// Integer and 4-bit float codes lie as paddle.nn.quant.weight_quantize writes them: a few columns
// are interleaved in runs of this many inputs. The last run is filled up with any codes.
inline constexpr int kInterleavedRun = 64;

// An absent dtype is that of the activations.
struct FormatInfo {
  const char* name;  // its quant_method
  int bits;
  std::optional<DType> dtype;
  std::optional<WeightLayout> layout;  // absent if the caller chooses
  bool interleaved;
  int size_multiple;  // of K and N
  ScaleLayout scales;
  std::optional<DType> scale_dtype = {};
  int least_group = 0;
  bool may_have_zero_points = false;  // int8, shaped like the scales
  bool has_global_scale = false;      // ColumnScales

  // An interleaved matrix has the shape [E, N / columns_per_row(), round_up(K, kInterleavedRun)].
  constexpr int columns_per_row() const { return interleaved ? 8 / bits : 1; }
};

// Past the last format, the name is null.
constexpr FormatInfo describe(WeightFormat format) {
  using D = DType;
  using S = ScaleLayout;
  constexpr WeightLayout kNK = WeightLayout::kNK;
  switch (format) {
    case WeightFormat::kDense:
      return {"none", 16, {}, {}, false, 1, S::kNone};
    // (code - 2^(bits - 1) - zero point) * scale
    case WeightFormat::kInt8:
      return {"weight_only_int8", 8, D::kInt8, kNK, true, 64, S::kGroups, {}, 64};
    case WeightFormat::kInt4:
      return {"weight_only_int4", 4, D::kInt8, kNK, true, 32, S::kGroups, {}, 32, true};
    // E2M1 * 2^(scale - 127)
    case WeightFormat::kMxfp4:
      return {"mxfp4", 4, D::kInt8, kNK, true, 32, S::kFixedGroups, D::kUInt8, 32};
    // E2M1 * scale * global scale
    case WeightFormat::kNvfp4:
      return {"nvfp4", 4, D::kInt8, kNK, true, 16, S::kFixedGroups, D::kFloat8, 16, false, true};
    // E4M3 * scale. Only the second may round activations to FP8 as well.
    case WeightFormat::kFp8:
      return {"weight_only_fp8", 8, D::kFloat8, kNK, false, 1, S::kBlocksOrColumns, D::kFloat32};
    case WeightFormat::kBlockFp8:
      return {"block_wise_fp8", 8, D::kFloat8, kNK, false, 1, S::kBlocks, D::kFloat32};
  }
  return {};
}

}  // namespace moe
