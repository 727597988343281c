// What the warps of the grouped kernel share: its parameters and its shared memory.
#pragma once

#include "cuda/ffn/formats/dense.cuh"
#include "cuda/ffn/sm90/weight_loader.cuh"
#include "cuda/ffn/token_gather.cuh"

namespace moe::cuda::sm90::grouped {

// A block has two consumer warpgroups, which multiply the same tokens by a panel each. The third
// warpgroup produces: a warp for each consumer's weights, and two warps for the tokens.
inline constexpr int kConsumers = 2;
inline constexpr int kTokenThreads = 2 * kWarp;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;

inline constexpr int kTileStrips = kConsumers * kStrips;
inline constexpr int kFp8Rows = kConsumers * kFp8RowStep;
inline constexpr int kQueuedTiles = 4;
inline constexpr int kSharedBytes = 227 << 10;
inline constexpr int kOutputBuffers = 2;
inline constexpr int kOutputBufferBytes = 2 * RowMap::kBoxBytes;

// Expanding a k-block for a few rows is so quick that handing it through the pipeline would take as
// long. This variant of a decoder packs as many into a stage as make it the size of a dense one.
template <class Decoder>
struct DeepStages : Decoder {};

template <class Decoder>
inline constexpr int kBlocksPerStage = 1;
template <class Decoder>
inline constexpr int kBlocksPerStage<DeepStages<Decoder>> = kPacking<Decoder>;

template <class Decoder>
inline constexpr bool kIsDense = std::is_same_v<Decoder, Dense<typename Decoder::Element>>;

// As many accumulators as a thread's registers hold, beside the weights or the partial products.
template <class Decoder>
inline constexpr int kMostRows = kIsDense<Decoder>              ? 192
                                 : kBlocksPerStage<Decoder> > 1 ? 64
                                 : Decoder::kFp8Inputs          ? kFp8Rows
                                 : Decoder::kIsBox              ? 160
                                                                : 128;

// Each row count is a main loop of its own. Where those are long, there are fewer.
template <class Decoder>
inline constexpr int kRowGranule = kIsDense<Decoder>     ? kRowStep
                                   : Decoder::kFp8Inputs ? kFp8RowStep
                                                         : 2 * kRowStep;

template <class Decoder>
inline constexpr int kMostStages = Decoder::kFp8Inputs ? 4 : 24;

// Each thread starts with 168 registers. The producers keep as many as the consumers can spare.
template <class Decoder>
inline constexpr uint32_t kProducerRegisters = Decoder::kFp8Inputs || !Decoder::kIsBox ? 72 : 56;
template <class Decoder>
inline constexpr uint32_t kConsumerRegisters =
    (168 * (kConsumers + 1) - kProducerRegisters<Decoder>) / kConsumers;

// The gather needs about 32 registers. Each further two hold the address of one row.
template <class Decoder>
using Gather =
    TokenGather<kTokenThreads, kMostRows<Decoder>, (kProducerRegisters<Decoder> - 32) / 2>;

template <class Decoder>
using Loader = WeightLoader<Decoder, kBlocksPerStage<Decoder> * kStrips>;

// In the order in which their tiles are handed out.
enum Phase { kSharedUp, kRoutedUp, kSharedDown, kRoutedDown, kDone };

MOE_INLINE bool is_up(int phase) { return phase < kSharedDown; }
MOE_INLINE bool is_routed(int phase) { return phase % 2; }

struct TilePlace {
  int phase;
  int row_tile;
  int panels[kConsumers];  // negative for one that sits this tile out; equal if they split a panel

  __device__ int first_panel() const { return min(unsigned(panels[0]), unsigned(panels[1])); }
  __device__ int next_panel() const { return max(panels[0], panels[1]) + 1; }
  __device__ int panel_of(int consumer) const { return consumer == 0 ? panels[0] : panels[1]; }
};

// A block's unit of work: neighbouring panels of one row tile, for one consumer or both.
struct Tile : TilePlace {
  int expert;
  int first_row;
  int rows;
};

struct PhaseParameters {
  CUtensorMap weights;
  RowMap input;
  RowMap output;
  Gemm gemm;
  int panels, stages;
  int panels_per_ticket;  // a power of two
  int tickets_across;     // for one row tile
  int raster_group;       // so many row tiles read a panel at about the same time, through the L2
  int reports;            // of finished panels, which a row tile of this phase makes
  uint64_t weight_cache_hint;

  __device__ bool starts_ticket(int panel) const { return (panel & (panels_per_ticket - 1)) == 0; }
};

struct Rings {
  int weight_stages;
  int token_stages;
  int token_block_bytes;
};

// FP8 tokens leave the consumers no time to compute addresses. So their stages are of constant size
// and number, and the weights travel in the tokens' ring.
inline constexpr Rings kFp8Rings{4, 4, kFp8Rows * kSwizzleBytes};

struct Fp8StageScales {
  float rows[kFp8Rows];
  Vector<float, kTileStrips> strips;
};

struct Parameters {
  PhaseParameters phases[kDone];
  RowMap zeros;  // for the k-blocks that fill up a GEMM's last stage
  Schedule* schedule;
  int shared_tiles;
  bool output_overwrites_input;
  int panels_per_tile;
  int stages_in_flight;  // for each consumer
  Rings rings;
};

template <int kStages>
struct RingBarriers {
  StageBarriers weights[kConsumers][kStages];
  StageBarriers tokens[kStages];
};

struct alignas(kVectorBytes) Control {
  StageBarriers queue[kQueuedTiles];
  Tile tiles[kQueuedTiles];
  TilePlace scheduled;  // this and the next are the scheduler's
  int routed_tiles;
};

// Stages come first, since the swizzle needs them on 1024-byte boundaries.
template <class Decoder>
class SharedMemory {
 public:
  using Addresses = typename Gather<Decoder>::Addresses;
  using Barriers = RingBarriers<kMostStages<Decoder>>;
  static constexpr int kCodeBytes = Loader<Decoder>::kCodeBytes,
                       kScaleBytes = Loader<Decoder>::kScaleBytes;
  static constexpr int kOutputBytes = kConsumers * kOutputBuffers * kOutputBufferBytes;
  static constexpr int kBytesForStages = kSharedBytes - kOutputBytes - sizeof(Control) -
                                         sizeof(Barriers) -
                                         (Decoder::kFp8Inputs ? 0 : sizeof(Addresses));
  static constexpr int kBytesPerWeightStage = kConsumers * (kCodeBytes + kScaleBytes);

  static_assert(!Decoder::kFp8Inputs ||
                kFp8Rings.weight_stages * kBytesPerWeightStage +
                        kFp8Rings.token_stages *
                            (kFp8Rings.token_block_bytes + sizeof(Fp8StageScales)) <=
                    kBytesForStages);

  __device__ SharedMemory(char* base, const Parameters& parameters)
      : base_(base), rings_(Decoder::kFp8Inputs ? Rings(kFp8Rings) : parameters.rings) {}

  __device__ Control& control() const {
    return *reinterpret_cast<Control*>(base_ + kSharedBytes - sizeof(Control));
  }
  __device__ Barriers& barriers() const { return reinterpret_cast<Barriers*>(&control())[-1]; }
  __device__ Addresses& token_addresses() const {
    return reinterpret_cast<Addresses*>(&barriers())[-1];
  }
  __device__ char* output(int consumer, int buffer) const {
    return base_ + (consumer * kOutputBuffers + buffer) * kOutputBufferBytes;
  }
  __device__ char* tokens(int stage) const {
    return base_ + kOutputBytes + stage * kBlocksPerStage<Decoder> * rings_.token_block_bytes;
  }
  __device__ int token_block_bytes() const { return rings_.token_block_bytes; }
  __device__ char* codes(int consumer, int stage) const {
    return tokens(rings_.token_stages) + (stage * kConsumers + consumer) * kCodeBytes;
  }
  __device__ char* scales(int consumer, int stage) const {
    return codes(0, rings_.weight_stages) + (stage * kConsumers + consumer) * kScaleBytes;
  }
  __device__ Fp8StageScales* fp8_scales(int stage) const {
    return reinterpret_cast<Fp8StageScales*>(scales(0, rings_.weight_stages)) + stage;
  }

  __device__ Pipeline token_pipeline() const { return {barriers().tokens, rings_.token_stages}; }
  __device__ Pipeline weight_pipeline(int consumer) const {
    if (Decoder::kFp8Inputs) return token_pipeline();
    return {barriers().weights[consumer], rings_.weight_stages};
  }

 private:
  char* base_;
  const Rings rings_;
};

}  // namespace moe::cuda::sm90::grouped
