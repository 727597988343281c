// The main loop: a ring of stages, which stays full from one tile to the next.
#pragma once

#include "cuda/ffn/sm80/loader.cuh"

namespace moe::cuda::sm80 {

inline constexpr int kMostSharedBytes = 99 << 10;  // what the smallest GPUs give a block

template <class Decoder, class Shape>
struct SharedMemory {
  // Where three stages allow it, all of a multiprocessor's blocks fit an A100, which keeps 1 KiB of
  // each block's for itself.
  static constexpr int kBudget =
      std::min(kMostSharedBytes, (164 / Shape::kBlocksPerMultiprocessor - 1) << 10);
  static constexpr int kStages = std::clamp<int>(
      (kBudget - sizeof(typename TileQueue<Shape>::Ring)) / sizeof(Stage<Decoder, Shape>), 3, 5);

  Stage<Decoder, Shape> stages[kStages];
  typename TileQueue<Shape>::Ring tiles;
};

// Each step reads its operands and then multiplies those of the step before, so the tensor cores
// have work across the barrier that begins a stage.
template <class Decoder, class Shape>
class MainLoop {
  using Memory = SharedMemory<Decoder, Shape>;
  using Stage = sm80::Stage<Decoder, Shape>;
  using Accumulators = typename Shape::Accumulators;
  static_assert(sizeof(Memory) <= kMostSharedBytes);
  static constexpr int kStages = Memory::kStages;
  static constexpr int kSteps = kDepth<Decoder> / kMmaK;

  // The compiler schedules within one turn of the loop. Decoding can only be spread out if a turn
  // starts with step 0. Without it, the barrier is better off in the middle, and a turn ends with
  // the next stage's step 0.
  static constexpr int kFirstStep = WeightReader<Decoder, Shape>::kDecodes ? 0 : 1;
  static constexpr int kLoaderLead = kStages - 1 + kFirstStep;  // in stages

  // Each count of groups has a loop of its own. Large tiles are seldom thin.
  static constexpr int kFewestGroups = Shape::kGroups < 8 ? 1 : 3;

 public:
  // The tile that is multiplied, and those that the loader can reach before a new one has arrived.
  static __device__ int tiles_in_use(const Gemm& gemm) {
    static_assert(2 + 2 * kLoaderLead < TileQueue<Shape>::kCapacity);
    return 2 + 2u * kLoaderLead / stages_per_tile<Decoder>(gemm);
  }

  __device__ MainLoop(const Gemm& gemm, const TileQueue<Shape>& tiles, Memory& memory)
      : gemm_(gemm), loader_(gemm, tiles), stages_(memory.stages) {
#pragma unroll 1
    for (int i = 0; i < kLoaderLead; ++i) {
      loader_.copy_irregular_parts(stages_[i]);
      loader_.copy_boxes(stages_[i]);
      loader_.commit();
      loader_.move_on_if_done();
    }
    if (kFirstStep > 0) await_stage<kStages - 1>();
  }

  // Copies of zeros are still on their way after the last tile.
  __device__ ~MainLoop() { __pipeline_wait_prior(0); }

  __device__ __forceinline__ void multiply(Tile tile, int groups, Accumulators& accumulators) {
    with_row_count<1, Shape::kGroups, kFewestGroups>(groups, [&](auto count) {
      weights_.with_read(gemm_, tile,
                         [&](auto read) { multiply<count.value>(read, accumulators); });
    });
  }

 private:
  template <int kGroups, class ReadWeights>
  __device__ __forceinline__ void multiply(ReadWeights read_weights, Accumulators& accumulators) {
    using Operands = sm80::Operands<typename Decoder::Element, Shape, kGroups>;
    const int stages = stages_per_tile<Decoder>(gemm_);
    int k = 0;
    const auto read = [&](int step) {
      Operands operands;
      read_weights(current(), k, step, operands.weights);
      tokens_.read(current().tokens, step, operands.tokens);
      return operands;
    };

    Operands operands = kFirstStep > 0 ? read(0) : Operands{};
#pragma unroll 1
    do {
      // The loader changes tiles between runs of the inner loop.
      const int end = min(stages, k + loader_.stages_left_in_tile());
#pragma unroll 1
      do {
#pragma unroll
        for (int i = kFirstStep; i < kFirstStep + kSteps; ++i) {
          const int step = i % kSteps;
          Stage& spent = current();
          if (step == 0) {
            begin_next_stage();
            loader_.copy_irregular_parts(spent);
          }
          const Operands next = read(step);
          if (step == 0) {
            loader_.copy_boxes(spent);
            loader_.commit();
          }
          operands.multiply(accumulators);
          operands = next;
        }
      } while (++k < end);
      loader_.move_on_if_done();
    } while (k < stages);
    if (kFirstStep == 0) operands.multiply(accumulators);
  }

  __device__ Stage& current() const {
    return *reinterpret_cast<Stage*>(reinterpret_cast<char*>(stages_) + offset_);
  }

  // Past it, the next stage has arrived, and no warp reads this one any more.
  __device__ __forceinline__ void begin_next_stage() {
    offset_ = offset_ == kLastOffset ? 0 : offset_ + sizeof(Stage);
    await_stage<kStages - 2>();
  }

  // Not __syncthreads(), since warps with different counts of groups come here in different loops.
  template <int kLaterStages>
  static __device__ __forceinline__ void await_stage() {
    __pipeline_wait_prior(kLaterStages);
    __barrier_sync(0);
  }

  static constexpr unsigned kLastOffset = (kStages - 1) * sizeof(Stage);

  const Gemm& gemm_;
  Loader<Decoder, Shape> loader_;
  TokenReader<Decoder, Shape> tokens_;
  WeightReader<Decoder, Shape> weights_;
  Stage* stages_;
  unsigned offset_ = kFirstStep > 0 ? 0 : kLastOffset;  // of the stage that is being read
};

}  // namespace moe::cuda::sm80
