// One floating-point element at a time, sharing no code with the kernels.
#pragma once

#include <cstring>

#include "core/scalar.h"
#include "core/tensor.h"

namespace moe::reference {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline float float8_value(uint8_t bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  if ((bits & 127) == 127) return NAN;
  const float size = exponent ? std::ldexp(8.0f + fraction, exponent - 10) : fraction / 512.0f;
  return bits & 128 ? -size : size;
}

inline uint8_t to_float8(float value) {
  if (value != value) return 127;
  const float size = std::min(std::fabs(value), kFloat8Max);
  const int exponent = size < 1.0f / 64 ? -6 : std::ilogb(size);
  const int steps = static_cast<int>(std::nearbyint(std::ldexp(size, 3 - exponent)));
  return (std::signbit(value) ? 128 : 0) | ((exponent + 6) * 8 + steps);
}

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

}  // namespace moe::reference
