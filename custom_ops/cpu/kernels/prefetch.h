// Prefetching that is spread over the arithmetic, so that the two overlap.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace moe::cpu {
namespace {

// How far a prefetch must run ahead of a stream to cover the memory's latency.
constexpr int kLeadBytes = 8 << 10;

constexpr int kPageBytes = 4 << 10, kPageLeadBytes = 4 * kLeadBytes;

// The address may lie past the array.
MOE_INLINE void prefetch(const void* array, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(array) + bytes));
}

// Has an address translated well before a stream reaches its page, so that the stream never stops.
// On small pages, that is worth a fifth of the speed.
MOE_INLINE void touch_page(const void* address) { __builtin_prefetch(address, 0, 2); }

// Prefetches the weights that come next, in the order of their addresses, a few lines for each step
// of a kernel. The hardware's own prefetcher stops whenever the kernel works on cached data.
class WeightPrefetcher {
 public:
  // The weights lie in runs of `run` bytes, `stride` apart.
  MOE_INLINE WeightPrefetcher(const void* start, int64_t run, int64_t stride)
      : at_(uintptr_t(start)), run_end_(at_ + run), gap_(stride - run), stride_(stride) {}

  // Sets the pace so that `steps` calls of step<kStepBytes>() cover `bytes`.
  template <int kStepBytes>
  MOE_INLINE void spread(int64_t bytes, int64_t steps) {
    pace_ = min<int64_t>(ceil_div(bytes, steps * ceil_div(kStepBytes, kCacheLine)), kCacheLine);
  }

  // All at once.
  MOE_INLINE void fetch(int64_t bytes) {
    pace_ = kCacheLine;
    for (; bytes > 0; bytes -= kCacheLine) step<kCacheLine>();
  }

  // Advances by at most kStepBytes.
  template <int kStepBytes>
  MOE_INLINE void step() {
    MOE_UNROLL
    for (int byte = 0; byte < kStepBytes; byte += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_));
      at_ += pace_;
      if (__builtin_expect(at_ >= run_end_, false)) {
        at_ += gap_;
        run_end_ += stride_;
        touch_page(reinterpret_cast<const void*>(at_ + kRunsAhead * stride_));
      }
    }
  }

  // Prefetches kBytes, and advances by `pace`, but not into the next run.
  template <int kBytes>
  MOE_INLINE void burst(int pace) {
    MOE_UNROLL
    for (int byte = 0; byte < kBytes; byte += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + byte));
    }
    touch_page(reinterpret_cast<const void*>((at_ + kPageLeadBytes) / kPageBytes * kPageBytes));
    at_ += pace;
    if (__builtin_expect(at_ >= run_end_, false)) {
      at_ = run_end_ + gap_;
      run_end_ += stride_;
    }
  }

 private:
  static constexpr int kRunsAhead = 16;

  uintptr_t at_;  // an integer, since it may run past the weights
  uintptr_t run_end_;
  int64_t gap_;
  int64_t stride_;
  int64_t pace_ = 0;
};

// Prefetches the same bytes of many rows, a slice at a time.
class RowPrefetcher {
 public:
  // For the inputs to the next K block or, if that is empty, for the results.
  template <class T>
  MOE_INLINE static RowPrefetcher of(const Gemm& gemm, Interval next, int slices) {
    constexpr int64_t kSize = sizeof(T);
    if (next.count) return {gemm.inputs, next.first * kSize, next.count * kSize, slices, false};
    return {gemm.results, 0, gemm.result_bytes, slices, true};
  }

  MOE_INLINE void fetch_slice(int first_row, int rows) const {
    for (int64_t at = at_; at < min(at_ + slice_, end_); at += kCacheLine) {
      for (int row = first_row; row < first_row + rows; ++row) {
        const char* line = static_cast<const char*>(rows_[row]) + at;
        to_write_ ? __builtin_prefetch(line, 1) : __builtin_prefetch(line);
      }
    }
  }

  MOE_INLINE void next_slice() { at_ += slice_; }

 private:
  MOE_INLINE RowPrefetcher(const void* const* rows, int64_t first, int64_t bytes, int slices,
                           bool to_write)
      : rows_(rows),
        at_(first),
        end_(first + bytes),
        slice_(round_up(ceil_div(bytes, slices), kCacheLine)),
        to_write_(to_write) {}

  const void* const* rows_;
  int64_t at_, end_, slice_;
  bool to_write_;
};

}  // namespace
}  // namespace moe::cpu
