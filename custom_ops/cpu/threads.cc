#include "cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <climits>
#include <fstream>

// Only Intel's and LLVM's runtimes have this.
extern "C" [[gnu::weak, gnu::visibility("default")]] int kmp_get_blocktime();

namespace moe::cpu {
namespace {

// Less work than this is over before a second thread has joined in.
constexpr double kBytesPerThread = 128 << 10;

// GNU OpenMP, in a forked child, waits for ever for the threads that stayed in the parent.
bool threads_are_lost = false;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { threads_are_lost = !kmp_get_blocktime; });

// The CPUs' worth of time that the container may use.
int cpu_quota() {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : INT_MAX;
}

// Importing Paddle sets OMP_NUM_THREADS=1 if it was unset, and its runtime, Intel's, reads that.
// But Paddle loads GNU's runtime first, which so still knows what the user asked for.
int threads_before_paddle() {
  static const auto gnu_max_threads = [] {
    void* gnu = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<int (*)()>(gnu ? dlsym(gnu, "omp_get_max_threads") : nullptr);
  }();
  return gnu_max_threads ? std::min(gnu_max_threads(), available_cpus()) : 1;
}

int max_threads() {
  if (threads_are_lost || omp_in_parallel()) return 1;
  if (const int requested = requested_threads ? requested_threads() : 0) return requested;
  const int threads = omp_get_max_threads();
  return threads > 1 ? threads : threads_before_paddle();
}

}  // namespace

int available_cpus() {
  static const int quota = cpu_quota();
  return std::min(omp_get_num_procs(), quota);
}

int threads_for(double bytes) {
  const double useful = bytes / kBytesPerThread;
  return useful < 2 ? 1 : static_cast<int>(std::min<double>(useful, max_threads()));
}

void wait_for(const std::atomic<bool>& flag) {
  constexpr int kSpins = 4096;  // after which the other thread may be waiting for this very CPU
  for (int64_t spins = 0; !flag.load(std::memory_order_acquire); ++spins) {
    if (spins > kSpins) sched_yield();
  }
}

}  // namespace moe::cpu
