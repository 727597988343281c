// Chooses the instruction set.
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "cpu/backend.h"
#include "cpu/kernels.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace moe::cpu {
namespace {

constexpr char kPathVariable[] = "FASTDEPLOY_MOE_CPU_PATH";

struct Path {
  const char* name;
  const Kernels* kernels;
};

// Best first.
std::vector<Path> available_paths() {
  std::vector<Path> paths;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    paths.push_back({"avx512_bf16", &kAvx512Bf16Kernels});
  }
  // Every CPU with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    paths.push_back({"avx2", &kAvx2Kernels});
  }
#elif defined(__aarch64__)
  constexpr unsigned long kHasBf16 = 1 << 14;  // HWCAP2_BF16, which older headers lack
  if (getauxval(AT_HWCAP2) & kHasBf16) paths.push_back({"neon_bf16", &kNeonBf16Kernels});
  paths.push_back({"neon", &kNeonKernels});
#endif
  paths.push_back({"plain", &kPlainKernels});
  return paths;
}

struct Choice {
  const Path* path = nullptr;
  bool is_forced = false;
};

thread_local Choice last;

Choice choose_path() {
  static const std::vector<Path> paths = available_paths();
  const char* wanted = std::getenv(kPathVariable);
  if (!wanted || !*wanted) return {&paths.front(), false};
  for (const Path& path : paths) {
    if (std::strcmp(path.name, wanted) == 0) return {&path, true};
  }
  std::string names;
  for (const Path& path : paths) names += (names.empty() ? "" : ", ") + std::string(path.name);
  fail(kPathVariable, " must be one of ", names, " on this CPU, but is '", wanted, "'");
}

}  // namespace

const Kernels& current_kernels() {
  last = choose_path();
  return *last.path->kernels;
}

const char* path_name() { return choose_path().path->name; }

std::string last_choice() {
  if (!last.path) return "";
  return last.path->name + (last.is_forced ? std::string(", set by ") + kPathVariable
                                           : ", the best that this CPU has");
}

}  // namespace moe::cpu
