// Threads, from the OpenMP runtime that the framework uses.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/scalar.h"

namespace moe::cpu {

// A binding may know better than OpenMP how many threads the user wants. 0 leaves it to OpenMP.
inline int (*requested_threads)() = nullptr;

// How many CPUs the affinity and the container's quota allow.
int available_cpus();

// How many threads to give work that takes about as long as reading `bytes` from memory.
int threads_for(double bytes);

// Calls body(item, thread) for each item. Items start in ascending order, so that one may wait for
// an earlier one. The body must not throw.
template <class Body>
void for_each_item(int64_t items, int threads, Body body) {
  if (threads == 1 || items <= 1) {
    for (int64_t item = 0; item < items; ++item) body(item, 0);
    return;
  }
  std::atomic<int64_t> next{0};
#pragma omp parallel num_threads(threads)
  for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < items;) {
    body(item, omp_get_thread_num());
  }
}

// Calls body(begin, end) on ranges that cover `count` equal pieces of work.
template <class Body>
void for_each_range(int64_t count, double bytes_each, Body body) {
  constexpr int kRangesPerThread = 4;  // so that a thread that starts late holds nobody up
  const int threads = threads_for(count * bytes_each);
  const int64_t ranges = std::min<int64_t>(count, threads == 1 ? 1 : threads * kRangesPerThread);
  for_each_item(ranges, threads, [&](int64_t range, int) {
    body(count * range / ranges, count * (range + 1) / ranges);
  });
}

// Returns once another thread has set the flag.
void wait_for(const std::atomic<bool>& flag);

}  // namespace moe::cpu
