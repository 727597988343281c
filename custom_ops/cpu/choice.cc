#include "cpu/choice.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

#include "cpu/backend.h"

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
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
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
  std::optional<ExpertWeights> weights = {};  // whose pointers are stale
  int64_t most_rows = 0;
  bool batch_invariant = false;
  int threads = 0;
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

int weight_bits(const ExpertWeights& weights) {
  return weights.format == WeightFormat::kDense ? 8 * size_of(weights.dtype)
                                                : describe(weights.format).bits;
}

const char* explain(Arithmetic arithmetic) {
  switch (arithmetic) {
    case Arithmetic::kFloat32:
      return "float32 arithmetic, as no 16-bit dot product here suits them";
    case Arithmetic::kBFloat16:
      return "bfloat16 dot products, which are exact for them";
    case Arithmetic::kInt16:
      return "int16 dot products, as they are integers";
  }
  return "";
}

const char* explain(NkKernel kernel) {
  switch (kernel) {
    case NkKernel::kGemv:
      return "[N,K] GEMV";
    case NkKernel::kStreamed:
      return "[N,K] streamed GEMM";
    case NkKernel::kPacked:
      return "[N,K] packed GEMM";
  }
  return "";
}

void explain_gemms(const Choice& choice, std::ostream& text) {
  const ExpertWeights& weights = *choice.weights;
  const Isa isa = choice.path->kernels->isa;
  const Arithmetic arithmetic = choose_arithmetic(isa, weights.format, weights.dtype);
  const bool is_dense = weights.format == WeightFormat::kDense;
  const auto kernel_of = [&](const Projection& matrix) {
    if (matrix.layout == WeightLayout::kKN) return "[K,N] GEMM";
    if (is_dense) return explain(choose_dense_nk_kernel(isa, choice.most_rows, matrix.inputs));
    return explain(choose_nk_kernel(isa, arithmetic, weight_bits(weights), choice.most_rows,
                                    choice.batch_invariant));
  };
  text << "; " << (is_dense ? name_of(weights.dtype) : describe(weights.format).name)
       << " weights in " << explain(arithmetic) << "; " << kernel_of(weights.up_gate) << ", then "
       << kernel_of(weights.down) << ", for the largest block, of " << choice.most_rows << " row(s)"
       << (choice.batch_invariant ? ", batch-invariant" : "") << "; " << choice.threads
       << " thread(s)";
}

}  // namespace

const Kernels& choose_kernels() {
  last = choose_path();
  return *last.path->kernels;
}

const char* path_name() { return choose_path().path->name; }

void record_gemms(const ExpertWeights& weights, int64_t most_rows, bool batch_invariant,
                  int threads) {
  last.weights = weights;
  last.most_rows = most_rows;
  last.batch_invariant = batch_invariant;
  last.threads = threads;
}

std::string last_choice() {
  if (!last.path) return "";
  std::ostringstream text;
  text << last.path->name;
  last.is_forced ? text << ", set by " << kPathVariable : text << ", the best that this CPU has";
  if (last.weights) explain_gemms(last, text);
  return text.str();
}

Blocking::Blocking(const ExpertWeights& weights, const Projection& matrix, int64_t rows)
    : layout_(matrix.layout), weight_bits_(weight_bits(weights)), rows_(rows) {}

// The accumulators, the K block in use and the one being prefetched.
int64_t Blocking::kn_bytes_per_column(int depth) const {
  return rows_ * sizeof(float) + 2 * depth * weight_bits_ / 8;
}

// Every K block loads and stores all accumulators, which a thinner one than this could not hide.
int Blocking::least_kn_depth() const {
  return rows_ <= 2 ? 2 : rows_ <= 16 ? 16 : rows_ < 64 ? 32 : kMaxKnDepth;
}

// Whole rows of a [K,N] matrix stream far better than parts of rows, so width comes first and depth
// gets the rest. With [N,K], a wide tile spreads the cost of packing the inputs.
int64_t Blocking::most_columns() const {
  if (layout_ == WeightLayout::kNK) return kL2Bytes / (rows_ * sizeof(float));
  return kL2Bytes / kn_bytes_per_column(least_kn_depth());
}

int Blocking::k_block(int64_t columns) const {
  const auto deepest = [](int least, int most, auto fits) {
    while (most > least && !fits(most)) most /= 2;
    return most;
  };
  if (layout_ == WeightLayout::kNK) {
    // The packed inputs, the panel in use and the one being prefetched share the L2 cache. Few rows
    // have narrow panels, and need whole columns to stream well.
    constexpr int kFewRows = 12, kColumnBytes = 4096;
    return deepest(kNkDepthUnit, kMaxNkDepth, [&](int depth) {
      return rows_ * depth <= kMaxPackedInputs &&
             (rows_ <= kFewRows || depth / 8 * weight_bits_ <= kColumnBytes);
    });
  }
  const auto within = [&](int64_t bytes) {
    return [=](int depth) { return columns * kn_bytes_per_column(depth) <= bytes; };
  };
  // Memory gives its full rate only to a GEMM that works wholly in the L1 cache.
  constexpr int64_t kL1Bytes = 48 << 10;
  const int in_l1 = deepest(2, 64, within(std::min(kL1Bytes, (rows_ + 1) * kL1Bytes / 4)));
  if (in_l1 >= rows_) return in_l1;
  return deepest(least_kn_depth(), rows_ < 64 ? 64 : kMaxKnDepth, within(kL2Bytes));
}

}  // namespace moe::cpu
