// The device, stream and scratch memory of one op, and how kernels are launched on them.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/backend.h"

namespace moe::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  fail<std::runtime_error>("CUDA error in fastdeploy_moe: ", cudaGetErrorString(status));
}

// Places inside a row are 32-bit, also as bytes.
inline void check_row_length(const char* name, int64_t length) {
  require(length <= 1 << 28, name, " must be at most 2^28 on a GPU, but is ", length);
}

int attribute_of(int device, cudaDeviceAttr attribute);

struct Grid {
  int64_t blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  int cluster = 1;
};

class Gpu {
 public:
  Gpu(Queue queue, Workspace& workspace);
  ~Gpu();
  Gpu(const Gpu&) = delete;

  int device() const { return queue_.device; }
  int generation() const { return generation_; }  // the major compute capability
  int multiprocessors() const { return multiprocessors_; }
  double peak_bytes_per_nanosecond() const;  // of DRAM

  template <class T>
  T* allocate(int64_t count) const {
    return static_cast<T*>(workspace_.allocate(count * sizeof(T)));
  }

  // A kernel may start while the one before it still runs, so each must call await_inputs().
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), Grid grid,
              const std::common_type_t<Parameters>&... arguments) const {
    const void* addresses[] = {&arguments...};
    launch_erased(reinterpret_cast<const void*>(kernel), grid, addresses);
  }

 private:
  void launch_erased(const void* kernel, Grid grid, const void** arguments) const;

  Queue queue_;
  Workspace& workspace_;
  int generation_, multiprocessors_, callers_device_;
};

// Returns once every earlier kernel of the stream has finished and its writes can be seen.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Lets the next kernel start and run up to its await_inputs(). If this comes after our own
// await_inputs(), the next kernel may read ahead whatever was complete before this one.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Takes the misses in the L2 and the TLB off the critical path. It reads no value, so it may come
// before the inputs are ready.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Bytes that a later kernel will want, to be pulled into the L2 while memory would be idle.
struct PrefetchRange {
  const void* data = nullptr;
  int64_t bytes = 0;

  __device__ __forceinline__ void fetch(unsigned part, unsigned parts) const {
#if __CUDA_ARCH__ >= 900
    constexpr unsigned kLine = 128;
    const uintptr_t start = reinterpret_cast<uintptr_t>(data);
    const unsigned each = round_up(ceil_div(unsigned(bytes), parts), kLine);
    const uintptr_t first = round_up(start, 16) + part * each,
                    end = min(first + each, (start + bytes) / 16 * 16);
    if (first < end)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first),
                   "r"(unsigned(end - first)));
#endif
  }
};

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }

// The shuffle tells the compiler that all lanes agree. What depends on the result can then live in
// uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

}  // namespace moe::cuda
