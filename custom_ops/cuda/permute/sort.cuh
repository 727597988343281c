// A stable counting sort of slots by expert: count, scan, place.
//
// Each block places the slots of one chunk of tokens. It needs each expert's count in earlier
// chunks and in all of them: for a short batch it counts every slot itself, else it adds up
// histograms.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/gpu.cuh"

namespace moe::cuda {

inline constexpr int kSortThreads = 512;

struct Chunks {
  int count;
  int tokens_each;
  int* histograms;  // [count,E], absent for a short batch

  // At most a chunk for each multiprocessor. For a long batch, launches the count of the
  // histograms.
  static Chunks cut(const Gpu& gpu, const Choices& choices);
};

// Calls use(e, the sum of size_of over earlier experts) for each expert, and returns the total.
template <class SizeOf, class Use>
__device__ int scan_experts(int experts, SizeOf size_of, Use use) {
  using Scan = cub::BlockScan<int, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  const int each = ceil_div(unsigned(experts), kSortThreads);
  const int begin = threadIdx.x * each, end = min(begin + each, experts);
  int sum = 0, total;
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert) sum += size_of(expert);
  Scan(storage).ExclusiveSum(sum, sum, total);
#pragma unroll 1
  for (int expert = begin; expert < end; ++expert) {
    const int size = size_of(expert);
    use(expert, sum);
    sum += size;
  }
  return total;
}

__device__ inline void clear_counters(int* counters, int count) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kSortThreads) counters[i] = 0;
  __syncthreads();
}

// Calls use(slot, expert) across the block for each slot that has an expert.
template <class Id, class ExpertOf, class Use>
__device__ __forceinline__ void for_each_slot(const Id* ids, unsigned begin, unsigned end,
                                              ExpertOf expert_of, Use use) {
  constexpr int kLoadsInFlight = 8;
#pragma unroll 1
  for (unsigned first = begin + threadIdx.x; first < end; first += kLoadsInFlight * kSortThreads) {
    const int left = end - first;
    Id loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      loaded[i] = i * kSortThreads < left ? (ids + first)[i * kSortThreads] : -1;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (const int expert = expert_of(loaded[i]); expert >= 0)
        use(first + i * kSortThreads, expert);
    }
  }
}

// The usual case has a loop of its own: for a short batch, every instruction here is latency.
template <class Use>
__device__ __forceinline__ void for_each_slot(const Choices& choices, unsigned begin, unsigned end,
                                              Use use) {
  const auto checked = [&](int64_t id) { return choices.local_expert(id); };
  const auto* narrow = static_cast<const int32_t*>(choices.ids.data);
  if (choices.ids.wide)
    return for_each_slot(static_cast<const int64_t*>(choices.ids.data), begin, end, checked, use);
  if (choices.expert_map) return for_each_slot(narrow, begin, end, checked, use);
  for_each_slot(
      narrow, begin, end, [&](int id) { return id < choices.all_experts ? id : -1; }, use);
}

// One block's part. Its members are called by all threads, in the order in which they stand.
class BlockSort {
 public:
  static size_t shared_bytes(int experts) { return 3 * experts * sizeof(int); }

  // May come before await_inputs(). A chunk past the last has no slots, but still learns the
  // totals.
  __device__ BlockSort(const Choices& choices, const Chunks& chunks, int chunk)
      : choices_(choices),
        chunks_(chunks),
        chunk_(chunk),
        my_token_(threadIdx.x / choices.top_k),
        tokens_each_round_(kSortThreads / choices.top_k) {
    extern __shared__ int counters[];
    next_row_ = counters;
    count_ = counters + choices.local_experts;
    first_row_ = counters + 2 * choices.local_experts;
    first_token_ = min(int64_t{chunk} * chunks.tokens_each, choices.tokens);
    end_token_ = min(int64_t{first_token_} + chunks.tokens_each, choices.tokens);
    prefetch(choices.ids.data);
    clear_counters(counters, 2 * choices.local_experts);
  }

  // An expert with n slots takes up padded(n) rows. Returns the rows of all.
  template <class Padded>
  __device__ int count_and_scan(Padded padded) {
    int *before = next_row_, *after = count_;
    const int first_expert = my_expert(first_token_);
    if (chunks_.histograms) {
      add_histograms(before, after);
    } else {
      const unsigned first_slot = first_token_ * choices_.top_k;
      for_each_slot(choices_, 0, choices_.slots(), [&](unsigned slot, int expert) {
        atomicAdd((slot < first_slot ? before : after) + expert, 1);
      });
    }
    first_round_ = {first_expert, __match_any_sync(kAllLanes, first_expert)};
    __syncthreads();
    const int total = scan_experts(
        choices_.local_experts, [&](int expert) { return padded(before[expert] + after[expert]); },
        [&](int expert, int row) {
          count_[expert] += before[expert];
          first_row_[expert] = row;
          next_row_[expert] += row;
        });
    __syncthreads();
    return total;
  }

  __device__ int count_and_scan() {
    return count_and_scan([](int count) { return count; });
  }

  __device__ int first_row(int expert) const { return first_row_[expert]; }
  __device__ int count(int expert) const { return count_[expert]; }

  struct Placed {
    int token;
    int choice;
    int expert;  // if negative, there is no row
    int row;
  };

  // Works in rounds of whole tokens, a thread for each slot. Calls use(Placed) for each slot.
  // Warps take turns at the counters, which keeps the order stable with one counter an expert.
  template <class Use>
  __device__ void place(Use use) {
    const unsigned top_k = choices_.top_k;
    auto [expert, peers] = first_round_;
#pragma unroll 1
    for (int first = first_token_, tokens; first < end_token_; first += tokens) {
      tokens = min(tokens_each_round_, end_token_ - first);
      const int next_expert = my_expert(first + tokens);
      const int leader = __ffs(peers) - 1;
      int row = 0;
#pragma unroll 1
      for (int turn = 0; turn < tokens * top_k; turn += kWarp) {
        if (threadIdx.x == turn + leader && expert >= 0)
          row = atomicAdd(next_row_ + expert, __popc(peers));
        __syncthreads();
      }
      row = __shfl_sync(kAllLanes, row, leader) + __popc(peers & ((1u << lane_index()) - 1));
      if (my_token_ < tokens)
        use(Placed{first + my_token_, int(threadIdx.x - my_token_ * top_k), expert, row});
      expert = next_expert;
      if (first + tokens < end_token_) peers = __match_any_sync(kAllLanes, expert);
    }
  }

 private:
  // Of this thread's slot in the round that starts at token `first`.
  __device__ int my_expert(int first) const {
    const bool has_slot = my_token_ < min(tokens_each_round_, end_token_ - first);
    return has_slot ? choices_.expert_of(first * choices_.top_k + threadIdx.x) : Choices::kSkipped;
  }

  // Threads share out the experts, and the chunks too when there are threads to spare.
  __device__ void add_histograms(int* before, int* after) const {
    constexpr int kLoadsInFlight = 16;
    const int experts = choices_.local_experts, groups = max(1, kSortThreads / experts);
#pragma unroll 1
    for (int i = threadIdx.x; i < groups * experts; i += kSortThreads) {
      const int expert = i % experts;
      int earlier = 0, all = 0;
#pragma unroll 1
      for (int first = i / experts; first < chunks_.count; first += kLoadsInFlight * groups) {
        int counts[kLoadsInFlight];
#pragma unroll
        for (int j = 0; j < kLoadsInFlight; ++j) {
          counts[j] =
              chunks_.histograms[min(first + j * groups, chunks_.count - 1) * experts + expert];
        }
#pragma unroll
        for (int j = 0; j < kLoadsInFlight; ++j) {
          all += first + j * groups < chunks_.count ? counts[j] : 0;
          earlier += first + j * groups < min(chunk_, chunks_.count) ? counts[j] : 0;
        }
      }
      atomicAdd(before + expert, earlier);
      atomicAdd(after + expert, all - earlier);
    }
  }

  const Choices& choices_;
  const Chunks& chunks_;
  int chunk_, my_token_, tokens_each_round_, first_token_, end_token_;
  struct {
    int expert;
    unsigned peers;
  } first_round_;
  int *next_row_, *count_, *first_row_;
};

}  // namespace moe::cuda
