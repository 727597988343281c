// The device and stream of one call, and how kernels are launched on them.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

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

template <class T>
T* allocate(Workspace& workspace, int64_t count) {
  return static_cast<T*>(workspace.allocate(count * sizeof(T)));
}

struct Grid {
  int64_t blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  int cluster = 1;
};

class Gpu {
 public:
  explicit Gpu(Queue queue) : queue_(queue) {
    check(cudaGetDevice(&callers_device_));
    if (callers_device_ != queue.device) check(cudaSetDevice(queue.device));
    generation_ = attribute(cudaDevAttrComputeCapabilityMajor);
    require<std::runtime_error>(generation_ >= 8, "fastdeploy_moe needs a GPU of compute ",
                                "capability 8.0 or later, but gpu:", queue.device, " is older");
  }
  ~Gpu() {
    if (callers_device_ != queue_.device) cudaSetDevice(callers_device_);
  }
  Gpu(const Gpu&) = delete;

  bool is_hopper() const { return generation_ == 9; }
  int multiprocessors() const { return attribute(cudaDevAttrMultiProcessorCount); }
  cudaStream_t stream() const { return queue_.stream; }

  // A kernel may start while the one before it still runs, so each must call await_inputs().
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) const {
    if (grid.blocks == 0) return;
    require(grid.blocks <= INT32_MAX, "the input needs more than 2^31 thread blocks");
    if (grid.shared_bytes > kSharedBytesWithoutAsking) allow_all_shared_memory(kernel);

    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
    const unsigned used = generation_ < 9 ? 0 : grid.cluster > 1 ? 2 : 1;
    const cudaLaunchConfig_t config = {dim3(grid.blocks), grid.threads, grid.shared_bytes,
                                       queue_.stream,     attributes,   used};
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  // 48 KiB, less room for a kernel's static arrays.
  static constexpr size_t kSharedBytesWithoutAsking = 32 << 10;

  int attribute(cudaDeviceAttr which) const {
    int value;
    check(cudaDeviceGetAttribute(&value, which, queue_.device));
    return value;
  }

  // Always the most there is: a limit set for one launch would race with other threads' launches.
  template <class Kernel>
  void allow_all_shared_memory(Kernel kernel) const {
    cudaFuncAttributes kernel_attributes;
    check(cudaFuncGetAttributes(&kernel_attributes, kernel));
    const int most =
        attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - int(kernel_attributes.sharedSizeBytes);
    if (kernel_attributes.maxDynamicSharedSizeBytes == most) return;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }

  Queue queue_;
  int callers_device_;
  int generation_;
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

// Safe even before await_inputs(), and takes the misses in the L2 and the TLB off the critical
// path.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }

}  // namespace moe::cuda
