// Element types, and moving them 16 bytes at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/gpu.cuh"

namespace moe::cuda {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

inline constexpr int kVectorBytes = 16;

template <class T, int kCount = kVectorBytes / sizeof(T)>
struct alignas(kCount * sizeof(T)) Vector {
  static constexpr int kSize = kCount;
  T at[kCount];
};

// Whether rows of `row_bytes` from `data` on all start on a 16-byte boundary.
MOE_INLINE bool is_vector_aligned(const void* data, int64_t row_bytes) {
  return (reinterpret_cast<uintptr_t>(data) | row_bytes) % kVectorBytes == 0;
}

// Calls body(T{}) with the C++ type of a 16-bit dtype.
template <class Body>
auto with_half_type(DType dtype, Body body) {
  return dtype == DType::kBFloat16 ? body(BFloat16{}) : body(Float16{});
}

template <class Body>
auto with_float_type(DType dtype, Body body) {
  return dtype == DType::kFloat32 ? body(float{}) : with_half_type(dtype, body);
}

// Two 16-bit values in one register, as the tensor cores hold them.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
}

// In as few loads as its size and alignment allow.
template <class T, int kCount>
__device__ __forceinline__ Vector<T, kCount> load_vector(const T* from) {
  constexpr int kWords = kCount * sizeof(T) / 4;
  using Word =
      std::conditional_t<kWords == 1, uint32_t, std::conditional_t<kWords == 2, uint2, uint4>>;
  Vector<Word, kCount * sizeof(T) / sizeof(Word)> words;
#pragma unroll
  for (int i = 0; i < words.kSize; ++i) words.at[i] = reinterpret_cast<const Word*>(from)[i];
  return bit_cast<Vector<T, kCount>>(words);
}

// Zeros stand in for all but the first `count` values. If kAligned, that is all of them or none.
template <class T, int kCount, bool kAligned>
__device__ __forceinline__ Vector<T, kCount> load_values(const T* from, int count) {
  if constexpr (kAligned) {
    return count > 0 ? load_vector<T, kCount>(from) : Vector<T, kCount>{};
  } else {
    Vector<T, kCount> values = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (i < count) values.at[i] = from[i];
    return values;
  }
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes, or of zeros where they do not exist. The libraries' wrappers pass a
// size instead, which costs five more instructions each time.
__device__ __forceinline__ void copy_vector_async_if(bool wanted, uint32_t shared,
                                                     const void* global, bool exists) {
  asm volatile(
      "{ .reg .pred wanted, zeros; setp.ne.u32 wanted, %2, 0; setp.eq.u32 zeros, %3, 0;"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(shared),
      "l"(global), "r"(int{wanted}), "r"(int{exists})
      : "memory");
}

__device__ __forceinline__ void copy_vector_async(void* shared, const void* global,
                                                  bool exists = true) {
  copy_vector_async_if(true, shared_address(shared), global, exists);
}

// The same, but slowly and at once if `global` is not aligned.
__device__ __forceinline__ void copy_vector_from_anywhere(char* shared, const void* global,
                                                          bool exists) {
  if (is_vector_aligned(global, 0)) return copy_vector_async(shared, global, exists);
#pragma unroll 1
  for (int i = 0; i < kVectorBytes; ++i)
    shared[i] = exists ? static_cast<const char*>(global)[i] : 0;
}

// A thread for each vector of each token's row. Short rows share a block.
struct RowGrid {
  static constexpr int kThreads = 128;

  int64_t tokens;
  int64_t vectors;
  unsigned blocks_per_row;

  RowGrid(int64_t tokens, int64_t vectors)
      : tokens(tokens), vectors(vectors), blocks_per_row(ceil_div(vectors, kThreads)) {}

  Grid grid() const {
    unsigned across = kThreads;
    while (across / 2 >= vectors) across /= 2;
    const unsigned down = kThreads / across;
    return {ceil_div(tokens, down) * blocks_per_row, dim3(across, down)};
  }

  __device__ int64_t token() const {
    return int64_t(blockIdx.x / blocks_per_row) * blockDim.y + threadIdx.y;
  }
  __device__ int64_t vector() const {
    return int64_t(blockIdx.x % blocks_per_row) * blockDim.x + threadIdx.x;
  }
  __device__ bool has_work() const { return token() < tokens && vector() < vectors; }
};

}  // namespace moe::cuda
