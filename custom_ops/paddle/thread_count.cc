#include "thread_count.h"

#include <dlfcn.h>

#include "cpu/threads.h"

namespace moe::paddle_binding {
namespace {

std::atomic<int> chosen_threads{0};

// Paddle passes each count that it is given to both OpenMP and MKL. Until then MKL follows OpenMP,
// so it stays at 1 while OpenMP is at 2 only if somebody asked for 1.
bool paddle_was_told_one_thread() {
  if (omp_get_max_threads() != 1) return false;
  void* mkl = dlopen("libmklml_intel.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!mkl) return false;
  const auto mkl_threads = reinterpret_cast<int (*)()>(dlsym(mkl, "MKL_Get_Max_Threads"));
  omp_set_num_threads(2);
  const bool told = mkl_threads() == 1;
  omp_set_num_threads(1);
  dlclose(mkl);
  return told;
}

int requested_threads() {
  if (!in_graph) return chosen_threads;
  // A predictor sets its own count on its own thread, for as long as it runs.
  if (paddle_was_told_one_thread()) return 1;
  return omp_get_max_threads() > 1 ? omp_get_max_threads() : chosen_threads.load();
}

[[maybe_unused]] const auto kInstalled = cpu::requested_threads = requested_threads;

}  // namespace

void set_threads(int threads) { chosen_threads = std::max(threads, 1); }

void adopt_threads(int ranks) {
  if (paddle_was_told_one_thread()) return set_threads(1);
  if (ranks > 0 && omp_get_max_threads() == 1) set_threads(cpu::available_cpus() / ranks);
}

}  // namespace moe::paddle_binding
