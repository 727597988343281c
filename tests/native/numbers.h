// One floating-point element at a time, sharing no code with the kernels.
#pragma once

#include <cstring>

#include "core/scalar.h"
#include "core/tensor.h"

namespace moe::numbers {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline float load(const void* data, DType dtype, int64_t i) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
  if (dtype == DType::kFloat16) return static_cast<const Half*>(data)[i];
  const uint32_t bits = uint32_t{static_cast<const uint16_t*>(data)[i]} << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

inline void store(void* data, DType dtype, int64_t i, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[i] = value;
  } else if (dtype == DType::kFloat16) {
    static_cast<Half*>(data)[i] = static_cast<Half>(value);
  } else {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    static_cast<uint16_t*>(data)[i] =
        value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

}  // namespace moe::numbers
