#include <cudaTypedefs.h>

#include "cuda/ffn/sm90/tensor_maps.cuh"

namespace moe::cuda::sm90 {
namespace {

// Looked up at run time, so that the library loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault));
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMap map_bytes(const void* data, std::array<cuuint64_t, 3> sizes,
                      std::array<cuuint64_t, 2> strides, int box_rows, int box_bytes,
                      CUtensorMapL2promotion promotion) {
  static const auto encode = find_encoder();
  const cuuint32_t box[] = {cuuint32_t(box_bytes), cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(data), sizes.data(),
             strides.data(), box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_bytes == kSwizzleBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<std::runtime_error>(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with ",
                              status);
  return map;
}

}  // namespace

CUtensorMap map_weights(const void* data, int experts, ByteMatrix matrix, int box_rows,
                        int box_bytes, bool k_major) {
  const cuuint64_t rows = matrix.rows, row_bytes = matrix.row_bytes;
  // With K along the rows, a tall box would visit each page of DRAM too often.
  const bool fetches_ahead = k_major && box_rows >= kStripColumns;
  return map_bytes(
      data, {row_bytes, rows, cuuint64_t(experts)}, {row_bytes, rows * row_bytes}, box_rows,
      box_bytes,
      fetches_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

RowMap::RowMap(const Rows& rows, int64_t row_bytes) {
  const cuuint64_t pitch = rows.pitch;
  map =
      map_bytes(rows.row(-kBoxRows), {cuuint64_t(row_bytes), kBoxRows, cuuint64_t(rows.count + 1)},
                {pitch, pitch}, kBoxRows, kSwizzleBytes, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

RowMap RowMap::zeros(const void* any_mapped_address) {
  RowMap zeros;
  zeros.map = map_bytes(any_mapped_address, {kVectorBytes, 1, 1}, {kVectorBytes, kVectorBytes},
                        kBoxRows, kSwizzleBytes, CU_TENSOR_MAP_L2_PROMOTION_NONE);
  return zeros;
}

}  // namespace moe::cuda::sm90
