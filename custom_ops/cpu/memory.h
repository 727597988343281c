// Addresses and scratch memory.
#pragma once

#include <sys/mman.h>

#include "core/tasks.h"

namespace moe::cpu {

// The address of an array's element. An absent array stays absent.
MOE_INLINE const char* element(const void* array, DType dtype, int64_t index) {
  return array ? static_cast<const char*>(array) + index * size_of(dtype) : nullptr;
}

MOE_INLINE char* element(void* array, DType dtype, int64_t index) {
  return const_cast<char*>(element(static_cast<const void*>(array), dtype, index));
}

inline constexpr uintptr_t kHugePage = 2 << 20;

// Large buffers come fresh from the system, and faulting one in 4 KiB at a time takes several times
// as long as filling it.
inline void prefer_huge_pages(void* data, size_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = round_up(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

template <class T>
T* allocate(Workspace& workspace, size_t count) {
  if (count * sizeof(T) < kHugePage) return static_cast<T*>(workspace.allocate(count * sizeof(T)));
  const size_t bytes = round_up(count * sizeof(T), kHugePage);
  const auto start = reinterpret_cast<uintptr_t>(workspace.allocate(bytes + kHugePage));
  T* aligned = reinterpret_cast<T*>(round_up(start, kHugePage));
  prefer_huge_pages(aligned, bytes);
  return aligned;
}

}  // namespace moe::cpu
