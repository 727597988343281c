// A ring of shared-memory stages between producer warps and consumer warps.
#pragma once

#include <cuda/ptx>

#include "cuda/elements.cuh"

namespace moe::cuda::sm90 {

namespace ptx = ::cuda::ptx;

// Named barriers, for the first two warpgroups. Barrier 0 is the whole block's.
__device__ __forceinline__ void synchronize_warpgroup(int index) {
  __barrier_sync_count(1 + index, 4 * kWarp);
}

__device__ __forceinline__ void synchronize_both_warpgroups() {
  __barrier_sync_count(3, 8 * kWarp);
}

struct StageBarriers {
  uint64_t full;
  uint64_t empty;

  __device__ void initialize(int producers, int consumers) {
    ptx::mbarrier_init(&full, producers);
    ptx::mbarrier_init(&empty, consumers);
  }
};

// One thread's position in the ring.
class Pipeline {
 public:
  __device__ Pipeline(StageBarriers* barriers, int stages, unsigned steps = 0)
      : barriers_(barriers), stages_(stages), stage_(steps % stages), lap_(steps / stages % 2) {}

  __device__ int stage() const { return stage_; }
  __device__ StageBarriers& barriers(int stage) const { return barriers_[stage]; }
  __device__ uint64_t* full() const { return &barriers_[stage_].full; }
  __device__ uint64_t* empty() const { return &barriers_[stage_].empty; }

  __device__ void wait_until_full() const { wait(full(), lap_); }
  __device__ bool is_full() const { return ptx::mbarrier_try_wait_parity(full(), lap_); }
  __device__ void wait_until_empty() const { wait(empty(), lap_ ^ 1); }

  __device__ void mark_empty() const { ptx::mbarrier_arrive(empty()); }
  __device__ void mark_full() const { ptx::mbarrier_arrive(full()); }
  // Counts as this thread's arrival, once its earlier cp.async copies have landed.
  __device__ void mark_full_after_copies() const {
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(full()))
        : "memory");
  }
  __device__ void expect_bytes(uint32_t bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(full())),
                 "r"(bytes)
                 : "memory");
  }
  __device__ void mark_full_after_bytes(uint32_t bytes) const {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full(),
                                   bytes);
  }

  __device__ void advance() {
    if (++stage_ == stages_) stage_ = 0, lap_ ^= 1;
  }

 private:
  static __device__ void wait(uint64_t* barrier, uint32_t lap) {
    while (!ptx::mbarrier_try_wait_parity(barrier, lap)) continue;
  }

  StageBarriers* barriers_;
  int stages_;
  int stage_;
  uint32_t lap_;
};

}  // namespace moe::cuda::sm90
