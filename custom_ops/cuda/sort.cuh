// A stable counting sort of slots by expert: count, scan, place.
//
// Each block places one chunk of the slots. It needs each expert's count in earlier chunks and in
// all of them: for a short batch it counts every slot itself, else it adds up per-chunk histograms.
//
// A Sink receives the result:
//   int padded(int count)                   the rows that an expert with `count` slots takes up
//   void place(int slot, int expert, int row)   for each slot; a negative expert has no row
//   void finish(const ExpertRows&)          by every block, of which the last places nothing
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/gpu.cuh"

namespace moe::cuda {

inline constexpr int kSortThreads = 512;

struct ExpertRows {
  const int* first;
  const int* count;
  int total;  // with padding
};

__device__ __forceinline__ bool is_last_block() { return blockIdx.x == gridDim.x - 1; }

// Calls use(e, the sum of size_of over earlier experts) for each expert, and returns the total.
template <class SizeOf, class Use>
__device__ int scan_experts(int experts, SizeOf size_of, Use use) {
  using Scan = cub::BlockScan<int, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  const int share = ceil_div(experts, kSortThreads);
  const int begin = threadIdx.x * share, end = min(begin + share, experts);
  int sum = 0, total;
  for (int expert = begin; expert < end; ++expert) sum += size_of(expert);
  Scan(storage).ExclusiveSum(sum, sum, total);
  for (int expert = begin; expert < end; sum += size_of(expert++)) use(expert, sum);
  return total;
}

namespace sorting {

inline constexpr int kMostChunks = 128;
inline constexpr int kMostSlotsToRecount = 8 * kSortThreads;
inline constexpr int kLoadsInFlight = 8;

struct Chunks {
  int count;
  int64_t slots_each;
  int* histograms = nullptr;  // [count,E]
};

__device__ inline void clear(int* counters, int count) {
  for (int i = threadIdx.x; i < count; i += kSortThreads) counters[i] = 0;
  __syncthreads();
}

// Calls use(i, load(i)) for begin <= i < end across the block, with several loads in flight.
template <class Load, class Use>
__device__ void for_each_loaded(int64_t begin, int64_t end, Load load, Use use) {
  for (int64_t first = begin + threadIdx.x; first < end; first += kLoadsInFlight * kSortThreads) {
    decltype(load(0)) values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) values[i] = load(min(first + i * kSortThreads, end - 1));
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kSortThreads < end) use(first + i * kSortThreads, values[i]);
    }
  }
}

// Adds one to counters_of(slot)[expert] for each slot that has an expert.
template <class CountersOf>
__device__ void count_slots(const Choices& choices, int64_t begin, int64_t end,
                            CountersOf counters_of) {
  const auto count_ids = [&](const auto* ids) {
    for_each_loaded(
        begin, end, [&](int64_t slot) { return ids[slot]; },
        [&](int64_t slot, int64_t id) {
          const int expert = choices.local_expert(id);
          if (expert >= 0) atomicAdd(counters_of(slot) + expert, 1);
        });
  };
  if (choices.ids.wide) return count_ids(static_cast<const int64_t*>(choices.ids.data));
  count_ids(static_cast<const int32_t*>(choices.ids.data));
}

template <class Sink>
__global__ void __launch_bounds__(kSortThreads) histogram_kernel(Choices choices, Chunks chunks) {
  extern __shared__ int counters[];
  const int experts = choices.local_experts;
  clear(counters, experts);
  await_inputs();
  admit_next_kernel();
  const int64_t begin = blockIdx.x * chunks.slots_each;
  count_slots(choices, begin, min(begin + chunks.slots_each, choices.slots()),
              [&](int64_t) { return counters; });
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += kSortThreads) {
    chunks.histograms[blockIdx.x * experts + expert] = counters[expert];
  }
}

// Threads share out the experts, and the chunks too when there are threads to spare.
__device__ inline void add_histograms(const Chunks& chunks, int experts, int* before, int* after) {
  const int teams = max(1, kSortThreads / experts);
  for (int i = threadIdx.x; i < teams * experts; i += kSortThreads) {
    const int expert = i % experts;
    int earlier = 0, all = 0;
#pragma unroll 16
    for (int chunk = i / experts; chunk < chunks.count; chunk += teams) {
      const int count = chunks.histograms[chunk * experts + expert];
      all += count;
      if (chunk < blockIdx.x) earlier += count;
    }
    atomicAdd(before + expert, earlier);
    atomicAdd(after + expert, all - earlier);
  }
}

// Warps take turns at the counters, which keeps the order stable with one counter an expert.
template <class Sink>
__device__ void place_slots(const Choices& choices, int64_t begin, int64_t end, int* next_row,
                            const Sink& sink) {
  for (int64_t first = begin; first < end; first += kSortThreads) {
    const int64_t slot = first + threadIdx.x;
    const int expert = slot < end ? choices.expert_of(slot) : Choices::kSkipped;
    const unsigned peers = __match_any_sync(kAllLanes, expert);
    const int leader = __ffs(peers) - 1;
    const int turns = ceil_div(min(end - first, int64_t{kSortThreads}), kWarp);
    int row = 0;
    for (int turn = 0; turn < turns; ++turn) {
      if (threadIdx.x == turn * kWarp + leader && expert >= 0) {
        row = atomicAdd(next_row + expert, __popc(peers));
      }
      __syncthreads();
    }
    row = __shfl_sync(kAllLanes, row, leader) + __popc(peers & ((1u << lane_index()) - 1));
    if (slot < end) sink.place(int(slot), expert, row);
  }
}

template <class Sink>
__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(Choices choices, Chunks chunks, Sink sink) {
  extern __shared__ int counters[];
  const int experts = choices.local_experts;
  int* before = counters;
  int* after = counters + experts;
  int* first_row = counters + 2 * experts;
  clear(counters, 2 * experts);
  await_inputs();
  admit_next_kernel();

  const int64_t begin = blockIdx.x * chunks.slots_each;
  if (chunks.histograms) {
    add_histograms(chunks, experts, before, after);
  } else {
    count_slots(choices, 0, choices.slots(), [&](int64_t slot) { return slot < begin ? before : after; });
  }
  __syncthreads();

  const int total = scan_experts(
      experts, [&](int expert) { return sink.padded(before[expert] + after[expert]); },
      [&](int expert, int row) { first_row[expert] = row; });
  __syncthreads();
  int* count = after;
  int* next_row = before;
  for (int expert = threadIdx.x; expert < experts; expert += kSortThreads) {
    count[expert] += before[expert];
    next_row[expert] += first_row[expert];
  }
  __syncthreads();

  place_slots(choices, begin, min(begin + chunks.slots_each, choices.slots()), next_row, sink);
  sink.finish(ExpertRows{first_row, count, total});
}

}  // namespace sorting

template <class Sink>
void sort_by_expert(const Gpu& gpu, Workspace& workspace, const Choices& choices,
                    const Sink& sink) {
  using namespace sorting;
  const int64_t slots = choices.slots();
  const int64_t slots_each = round_up(ceil_div(slots + 1, kMostChunks), kSortThreads);
  Chunks chunks{int(ceil_div(slots, slots_each)), slots_each};
  const size_t counter_bytes = choices.local_experts * sizeof(int);
  if (slots > kMostSlotsToRecount) {
    chunks.histograms = allocate<int>(workspace, chunks.count * choices.local_experts);
    gpu.launch(histogram_kernel<Sink>, {chunks.count, kSortThreads, counter_bytes}, choices, chunks);
  }
  gpu.launch(sort_kernel<Sink>, {chunks.count + 1, kSortThreads, 3 * counter_bytes}, choices, chunks,
             sink);
}

}  // namespace moe::cuda
