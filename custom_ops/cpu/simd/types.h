// The vector types. The header of an instruction set defines MOE_VECTOR_BYTES and includes this.
//
// Everything under simd/ and kernels/ is compiled once for each instruction set. It all has
// internal linkage, or the linker could hand one path's code to a CPU that cannot run it.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"

// For lambdas in inner loops, whose arguments must stay in registers.
#define MOE_INLINE_LAMBDA __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define MOE_UNROLL  // or the instrumented kernels take minutes to compile
#else
#define MOE_UNROLL _Pragma("GCC unroll 64")
#endif

#ifdef __aarch64__
#define MOE_VECTOR_REGISTER "w"
#else
#define MOE_VECTOR_REGISTER "v"
#endif

namespace moe::cpu {
namespace {

constexpr int kLanes = MOE_VECTOR_BYTES / 4;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
// Two 16-bit values in each 32-bit lane.
using ShortPairs = uint16_t __attribute__((vector_size(4 * kLanes)));
using Int16Pairs = int16_t __attribute__((vector_size(4 * kLanes)));

constexpr int kSpans = kLanes / kSpanLanes;
using Span = float __attribute__((vector_size(4 * kSpanLanes)));

using NibbleTable = int8_t __attribute__((vector_size(16)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class Value>
MOE_INLINE Value read(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
MOE_INLINE void write(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

}  // namespace
}  // namespace moe::cpu
