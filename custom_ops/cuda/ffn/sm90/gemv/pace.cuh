// Keeps the GEMV's blocks in step, by the clock.
//
// Left to race, they drift apart by several microseconds, and the last ones finish alone while DRAM
// idles. So each warpgroup spreads its loads evenly over the time that DRAM needs for all the
// weights. Only the time depends on this, never a result.
#pragma once

#include <cuda/ptx>

#include "cuda/ffn/choice.cuh"

namespace moe::cuda::sm90::gemv {

// Absent ids are 0.
__device__ __forceinline__ int expert_of(const Choices& choices, int slot) {
  return choices.ids.data ? choices.expert_of(slot) : 0;
}

// The time that DRAM needs, in nanoseconds.
struct Traffic {
  float per_expert;
  float besides;  // the shared expert, less whatever is in the L2 already

  static Traffic of(const Gpu& gpu, const RoutedTokens& task);

  // Called by a whole warp. An expert that repeats is read only once. Two that are a multiple of
  // 256 apart count as one, which only makes the pace quicker.
  __device__ float duration(const Choices& choices) const {
    unsigned seen[8] = {};
#pragma unroll 1
    for (int slot = lane_index(); slot < int(choices.slots()); slot += kWarp) {
      const int expert = expert_of(choices, slot);
      const unsigned bit = expert >= 0 ? expert % 256 : 256;
#pragma unroll
      for (unsigned i = 0; i < 8; ++i) seen[i] |= __funnelshift_lc(0, 1, bit - 32 * i);
    }
    int experts = 0;
    for (const unsigned word : seen) experts += __popc(__reduce_or_sync(kAllLanes, word));
    return fmaxf(per_expert * experts + besides, 0.0f);
  }
};

class Pace {
 public:
  __device__ explicit Pace(float duration) : duration_(duration), start_(now() - kLead) {}

  // The next loads fill this part of the time. A block's four producer warps take turns.
  __device__ void spread(float loads, float from, float to) {
    interval_ = __fdividef(duration_ * (to - from), fmaxf(loads, 1.0f));
    due_ = start_ + unsigned(duration_ * from) + interval_ * warp_of_group() / kWarpgroups;
  }

  // Never waits longer than the duration, even if the clock wraps or is set.
  __device__ void await_turn() {
    while (due_ - now() < duration_) continue;
    due_ += interval_;
  }

 private:
  static constexpr unsigned kLead = 200;  // so that DRAM always has a few loads waiting

  static __device__ unsigned now() { return ::cuda::ptx::get_sreg_globaltimer_lo(); }

  unsigned duration_, start_, interval_ = 0, due_ = 0;
};

}  // namespace moe::cuda::sm90::gemv
