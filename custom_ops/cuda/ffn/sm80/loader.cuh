// Fills the stages with cp.async. It runs ahead of the multiplying, and on into the next tiles.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/ffn/sm80/stage.cuh"

namespace moe::cuda::sm80 {

// kThreads copy a box in passes, and each keeps to one vector of its rows.
template <class Box, int kThreads>
struct Passes {
  static constexpr int kVectors = Box::kBoxBytes / kVectorBytes;
  static constexpr int kRows = kThreads / kVectors;
  static constexpr int kBytes = kRows * Box::kBoxBytes;
  static constexpr int kCount = Box::kBoxRows / kRows;
  static_assert(kRows % 8 == 0, "a thread's rows must share one swizzle");

  static __device__ int first_row(unsigned thread) { return thread % kThreads / kVectors; }
  static __device__ int byte(unsigned thread) { return thread % kVectors * kVectorBytes; }
  static __device__ int place(unsigned thread) {
    return Box::offset(first_row(thread), thread % kVectors);
  }
};

// Gathers a tile's rows, a stage at a time.
template <class Box, class Shape>
class TokenCopier {
  using Pass = Passes<Box, Shape::kThreads>;

 public:
  __device__ __forceinline__ void begin(const Gemm& gemm, const Tile& tile, unsigned thread) {
    from_ = gemm.input.data + Pass::byte(thread);
    bytes_left_ = 2 * gemm.weights.inputs - Pass::byte(thread);
#pragma unroll
    for (int pass = 0; pass < Pass::kCount; ++pass) {
      const int inside = Pass::first_row(thread) + pass * Pass::kRows,
                row = tile.first_row + inside;
      sources_[pass] = inside >= tile.rows ? kNoRow
                       : gemm.source_rows  ? gemm.source_rows[row]
                                           : row;
    }
  }

  // Rows past the tile's end keep what they held: no other row's result depends on them.
  __device__ __forceinline__ void copy_next(const Gemm& gemm, char* to) {
#pragma unroll
    for (int pass = 0; pass < Pass::kCount; ++pass) {
      copy_vector_async_if(sources_[pass] != kNoRow,
                           shared_address(to) + place_ + pass * Pass::kBytes,
                           from_ + row_offset(sources_[pass], gemm.input.pitch), bytes_left_ > 0);
    }
    from_ += Box::kBoxBytes;
    bytes_left_ -= Box::kBoxBytes;
  }

 private:
  static constexpr int kNoRow = -1;

  unsigned place_ = kept_in_register(Pass::place(threadIdx.x));
  const char* from_;  // this thread's next vector, in row 0 of the input
  int bytes_left_;
  int sources_[Pass::kCount];  // the input row of each pass
};

inline constexpr int kStripCopiers = kWarpgroupThreads / kStrips;

// Does what Decoder::copy_strip() does for aligned boxes, but only steps from each to the next.
template <class Decoder, bool = Decoder::kIsBox>
class BoxCopier {
  using Pass = Passes<Decoder, kStripCopiers>;

 public:
  static __device__ bool applies(const Projection& weights) {
    return !Decoder::kIsInterleaved || is_vector_aligned(weights.weight, 0);
  }

  __device__ __forceinline__ void begin(const Strip& strip, bool exists, unsigned thread) {
    const ByteMatrix matrix = Decoder::matrix(strip.weights);
    const BoxOrigin origin = Decoder::origin(strip);
    const int row = origin.row + Pass::first_row(thread), byte = origin.byte + Pass::byte(thread);
    from_ = static_cast<const char*>(strip.weights.weight) +
            (strip.expert * matrix.rows + row) * matrix.row_bytes + byte;
    pitch_ = uniform(matrix.row_bytes);
    rows_left_ = exists ? int(matrix.rows) - row : 0;
    bytes_left_ = int(matrix.row_bytes) - byte;
  }

  // `to` is the stage's first strip.
  __device__ __forceinline__ void copy_next(const Projection& weights, char* to) {
    const int rows = bytes_left_ > 0 ? rows_left_ : 0;
#pragma unroll
    for (int pass = 0; pass < Pass::kCount; ++pass) {
      copy_vector_async_if(applies(weights), shared_address(to) + place_ + pass * Pass::kBytes,
                           from_ + row_offset(pass * Pass::kRows, pitch_),
                           pass * Pass::kRows < rows);
    }
    const BoxOrigin step = Decoder::origin({weights, 0, 0, 1});
    from_ += row_offset(step.row, pitch_) + step.byte;
    rows_left_ -= step.row;
    bytes_left_ -= step.byte;
  }

 private:
  unsigned place_ = kept_in_register(threadIdx.x / kStripCopiers * Decoder::kStripBytes +
                                     Pass::place(threadIdx.x));
  unsigned pitch_;
  const char* from_;            // this thread's first vector of the next box
  int rows_left_, bytes_left_;  // in the matrix, from there on
};

template <class Decoder>
struct BoxCopier<Decoder, false> {
  static __device__ bool applies(const Projection&) { return false; }
  __device__ void begin(const Strip&, bool, unsigned) {}
  __device__ void copy_next(const Projection&, char*) {}
};

template <class Decoder, class Shape>
class Loader {
  using Stage = sm80::Stage<Decoder, Shape>;

 public:
  __device__ Loader(const Gemm& gemm, const TileQueue<Shape>& tiles) : gemm_(gemm), tiles_(tiles) {
    begin_tile();
  }

  // A stage takes these three calls. Only the first branches, so the second can go among products.
  __device__ __forceinline__ void copy_irregular_parts(Stage& stage) const {
    if (!boxes_.applies(gemm_.weights) && has_tile_)
      Decoder::template copy_strip<kStripCopiers>(stage.codes[threadIdx.x / kStripCopiers],
                                                  strip());
    if (Decoder::kScaleBytes > 0 && copies_scales_ && has_tile_)
      Decoder::copy_scales(stage.scales[threadIdx.x / kStripCopiers], strip(),
                           threadIdx.x % kScaleCopiers);
  }

  __device__ __forceinline__ void copy_boxes(Stage& stage) {
    boxes_.copy_next(gemm_.weights, stage.codes[0]);
    tokens_.copy_next(gemm_, stage.tokens);
  }

  __device__ __forceinline__ void commit() {
    __pipeline_commit();
    ++k_;
  }

  __device__ int stages_left_in_tile() const { return stages_per_tile<Decoder>(gemm_) - k_; }

  __device__ __forceinline__ void move_on_if_done() {
    if (stages_left_in_tile() > 0) return;
    ++n_;
    begin_tile();
  }

 private:
  __device__ Strip strip() const { return {gemm_.weights, expert_, column_, k_}; }

  __device__ __forceinline__ void begin_tile() {
    const Tile tile = tiles_[n_];
    const WarpPart<Shape> warp;
    has_tile_ = tile.rows > 0;
    expert_ = tile.expert;
    column_ =
        gemm_.strip_column(tile.first_panel + warp.panel(), warp.thread / kStripCopiers % kStrips);
    k_ = 0;
    tokens_.begin(gemm_, tile, warp.thread);
    boxes_.begin(strip(), has_tile_, warp.thread);
  }

  // Warps 0, 2, 5 and 7, so that no two of them share tensor cores.
  static __device__ bool copies_scales(WarpPart<Shape> warp = {}) {
    return warp.thread / kWarp % 2 == warp.panel() && warp.lane() < kScaleCopiers;
  }

  const Gemm& gemm_;
  const TileQueue<Shape>& tiles_;
  unsigned n_ = 0;
  bool has_tile_;
  int expert_, column_, k_;  // of this thread's next strip
  bool copies_scales_ = kept_in_register(Decoder::scales_weights(gemm_.weights) && copies_scales());
  TokenCopier<typename Stage::TokenBox, Shape> tokens_;
  BoxCopier<Decoder> boxes_;
};

}  // namespace moe::cuda::sm80
