#include <map>
#include <set>

#include "cuda/gpu.cuh"

namespace moe::cuda {
namespace {

// 48 KiB, less room for a kernel's static arrays.
constexpr size_t kSharedBytesWithoutAsking = 32 << 10;

// Always the most there is: a limit set for one launch would race with other threads' launches.
void allow_all_shared_memory(const void* kernel, int device) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  if (allowed.count({kernel, device})) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  const int most = attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                   int(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  allowed.emplace(kernel, device);
}

}  // namespace

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

Gpu::Gpu(Queue queue, Workspace& workspace)
    : queue_(queue),
      workspace_(workspace),
      generation_(attribute_of(queue.device, cudaDevAttrComputeCapabilityMajor)),
      multiprocessors_(attribute_of(queue.device, cudaDevAttrMultiProcessorCount)) {
  require<std::runtime_error>(generation_ >= 8, "fastdeploy_moe needs a GPU of compute ",
                              "capability 8.0 or later, but gpu:", queue.device, " is older");
  check(cudaGetDevice(&callers_device_));
  if (callers_device_ != queue.device) check(cudaSetDevice(queue.device));
}

Gpu::~Gpu() {
  if (callers_device_ != queue_.device) cudaSetDevice(callers_device_);
}

double Gpu::peak_bytes_per_nanosecond() const {
  thread_local std::map<int, double> known;  // the driver is slow to tell a clock rate
  const auto [peak, is_new] = known.try_emplace(queue_.device);
  if (is_new) {
    const double transfers = 2e-6 * attribute_of(queue_.device, cudaDevAttrMemoryClockRate);
    peak->second = transfers * attribute_of(queue_.device, cudaDevAttrGlobalMemoryBusWidth) / 8;
  }
  return peak->second;
}

void Gpu::launch_erased(const void* kernel, Grid grid, const void** arguments) const {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "the input needs more than 2^31 thread blocks");
  if (grid.shared_bytes > kSharedBytesWithoutAsking) allow_all_shared_memory(kernel, queue_.device);

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  const unsigned used = generation_ < 9 ? 0 : grid.cluster > 1 ? 2 : 1;
  const cudaLaunchConfig_t config = {dim3(grid.blocks), grid.threads, grid.shared_bytes,
                                     queue_.stream,     attributes,   used};
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)));
}

}  // namespace moe::cuda
