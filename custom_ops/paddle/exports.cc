// What a program can ask of the op library besides the ops. Python calls these through ctypes.
#include <cmath>

#include "cpu/threads.h"
#include "execute.h"
#include "thread_count.h"

#define MOE_EXPORT extern "C" [[gnu::visibility("default")]]

// `gpu` is a device index, or negative for the CPU.
MOE_EXPORT const char* fastdeploy_moe_kernel_path(int gpu) {
  try {
#ifdef MOE_WITH_CUDA
    if (gpu >= 0) return moe::cuda::path_name(gpu);
#endif
    return gpu < 0 ? moe::cpu::path_name() : "none";
  } catch (const std::exception&) {
    return "none";  // An op says why.
  }
}

// The text lasts until this thread's next call.
MOE_EXPORT const char* fastdeploy_moe_last_choice() {
  thread_local std::string choice;
  return (choice = moe::last_op.choice()).c_str();
}

MOE_EXPORT int64_t fastdeploy_moe_last_op_time() { return moe::last_op.time; }

// How many threads a large eager call takes on the CPU.
MOE_EXPORT int fastdeploy_moe_threads() {
  moe::paddle_binding::in_graph = false;
  return moe::cpu::threads_for(HUGE_VAL);
}

MOE_EXPORT void fastdeploy_moe_set_threads(int threads) {
  moe::paddle_binding::set_threads(threads);
}

MOE_EXPORT void fastdeploy_moe_adopt_threads(int ranks) {
  moe::paddle_binding::adopt_threads(ranks);
}
