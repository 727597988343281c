// Prints what this CPU can read in GB/s, then multiply in GFLOP/s (0 without AVX-512 BF16).
#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

template <class Body>
double best_seconds(Body body) {
  double best = 1e9;
  for (int round = 0; round < 20; ++round) {
    const double start = omp_get_wtime();
#pragma omp parallel
    body();
    best = std::min(best, omp_get_wtime() - start);
  }
  return best;
}

// Each thread reads kStreams sequences of addresses at once.
template <int kStreams>
double read_rate() {
  constexpr size_t kLine = 64, kLead = 10240 / kStreams, kStreamBytes = (1 << 30) / kStreams + 1024;
  const std::vector<char> data(kStreams * kStreamBytes + kLead, 1);
  const auto read = [&] {
#pragma omp for
    for (size_t at = 0; at < kStreamBytes; at += kLine) {
#pragma GCC unroll 4
      for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(&data[stream * kStreamBytes + at + kLead]);
        asm volatile("" : : "r"(data[stream * kStreamBytes + at]));
      }
    }
  };
  return kStreams * kStreamBytes / best_seconds(read);
}

double multiply_rate() {
#ifdef __AVX512BF16__
  constexpr int kSteps = 1 << 22, kChains = 16, kFlops = 64;
  const auto multiply = [] {
    __m512 sums[kChains] = {};
    const auto operand = __m512bh(_mm512_set1_epi16(0x3f81));
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 16
      for (__m512& sum : sums) asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(operand));
    }
  };
  return 1.0 * omp_get_max_threads() * kSteps * kChains * kFlops / best_seconds(multiply);
#else
  return 0;
#endif
}

int main() {
  std::printf("%.0f %.0f\n", std::max(read_rate<1>(), read_rate<4>()) / 1e9, multiply_rate() / 1e9);
}
