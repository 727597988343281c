#include "cpu/schedule.h"

#include <numeric>

#include "cpu/choice.h"

namespace moe::cpu {
namespace {

// Wide tiles stream best, so they are as wide as the cache and `pieces` allow. Each of the
// `columns` has `accumulators_each` in a row.
int64_t tile_width(int64_t columns, int accumulators_each, Blocking blocking, int64_t pieces) {
  const int64_t widest = blocking.most_columns() / accumulators_each;
  const int64_t units = ceil_div(columns, kColumnUnit);
  const int64_t tiles = round_up(ceil_div(units, widest / kColumnUnit), pieces);
  return ceil_div(units, tiles) * kColumnUnit;
}

// Threads take whole blocks while there is one for each. Those left over are cut into as many
// pieces as give every thread the same work, or enough for it not to matter.
int64_t pieces_of(int64_t block, int64_t blocks, int threads) {
  const int64_t left_over = blocks % threads;
  if (block < blocks - left_over) return 1;
  return std::min(threads / std::gcd<int64_t>(left_over, threads),
                  ceil_div(4 * threads, left_over));
}

}  // namespace

std::vector<RowSpan> cut_into_blocks(const std::vector<RowSpan>& spans) {
  std::vector<RowSpan> blocks;
  blocks.reserve(spans.size());
  for (const RowSpan& span : spans) {
    const int64_t parts = ceil_div(span.count, kMaxBlockRows);
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t begin = span.count * part / parts, end = span.count * (part + 1) / parts;
      blocks.push_back({span.expert, span.first + begin, end - begin});
    }
  }
  return blocks;
}

std::vector<Tile> plan_wave(const Pipeline& pipeline, const RowSpan* blocks, int64_t count,
                            int threads) {
  const ExpertWeights& weights = pipeline.weights;
  const int64_t hidden = weights.hidden(), width = weights.width();
  std::vector<Tile> tiles;
  const auto size = [&] { return static_cast<int64_t>(tiles.size()); };

  std::vector<Range> producers(count);
  for (int64_t b = 0, wave_row = 0; b < count; wave_row += blocks[b++].count) {
    const int64_t step = tile_width(width, 2, {weights, weights.up_gate, blocks[b].count},
                                    pieces_of(b, count, threads));
    producers[b].begin = size();
    for (int64_t at = 0; at < width; at += step) {
      tiles.push_back({blocks[b], wave_row, false, {at, std::min(at + step, width)}, {}, {}});
    }
    producers[b].end = size();
  }

  int64_t previous_first = 0, previous_step = 0;
  for (int64_t b = 0, wave_row = 0; b < count; wave_row += blocks[b++].count) {
    // Blocks add to the output in turn. Where their times differ, a thread that had one to itself
    // would keep the next waiting, so all threads share it.
    const bool shared = pipeline.partial_sums && blocks[b].count > 2 * kBalancedRows;
    const int64_t step = tile_width(hidden, 1, {weights, weights.down, blocks[b].count},
                                    shared ? threads : pieces_of(b, count, threads));
    const int64_t first = size();
    for (int64_t at = 0; at < hidden; at += step) {
      Tile tile{blocks[b], wave_row, true, {at, std::min(at + step, hidden)}, producers[b], {}};
      if (pipeline.partial_sums && b > 0) {
        tile.earlier = {previous_first + at / previous_step,
                        previous_first + ceil_div(tile.columns.end, previous_step)};
      }
      tiles.push_back(tile);
    }
    previous_first = first;
    previous_step = step;
  }
  return tiles;
}

}  // namespace moe::cpu
