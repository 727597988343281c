// Tells a program which kernels its calls will use.
#include "cpu/backend.h"
#include "cuda/backend.h"

// `gpu` is a device index, or negative for the CPU.
extern "C" [[gnu::visibility("default")]] const char* fastdeploy_moe_kernel_path(int gpu) {
  try {
#ifdef MOE_WITH_CUDA
    if (gpu >= 0) return moe::cuda::path_name(gpu);
#endif
    return gpu < 0 ? moe::cpu::path_name() : "none";
  } catch (const std::exception&) {
    return "none";  // An op says why.
  }
}
