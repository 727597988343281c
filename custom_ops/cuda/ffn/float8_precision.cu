#include <cmath>

#include "cuda/ffn/float8_precision.cuh"

namespace moe::cuda {
namespace {

// Mean squares of a row's relative error, for normal inputs and weights, without residuals.
constexpr double kSquareFromInput = 0.034 * 0.034;
constexpr double kSquareFromActivations = 0.023 * 0.023;

// The mean square at which one row in a million is off by 5%. A row's error is an average over the
// expert's features and its own columns, so its logarithm spreads less as they grow. A token may
// put all its weight on one expert, so top_k does not count.
double allowed_square(const ExpertWeights& weights) {
  constexpr double kTolerance = 0.05, kDeviations = 4.75;
  const double spread = std::sqrt(5.0 / weights.width() + 1.3 / weights.hidden());
  return std::pow(kTolerance / std::exp(kDeviations * spread), 2);
}

// The fewest leading blocks whose residuals bring `square` down to `allowed`.
int blocks_to_refine(int64_t columns, double square, double allowed) {
  return std::ceil(columns * std::max(0.0, 1 - allowed / square) / kFloat8Block);
}

// How many residuals fit beside the blocks of a row of `columns`.
int room_for_residuals(int64_t columns, int64_t row_bytes) {
  const int64_t blocks = ceil_div(columns, kFloat8Block);
  return std::min(blocks, row_bytes / int(kFloat8Block + sizeof(float)) - blocks);
}

// There must be too many rows to hide behind the weights, and enough work for each value of the
// input to pay for rounding it.
bool is_worth_rounding(const ExpertWeights& weights, Workload workload) {
  return workload.rows_per_expert >= 64 && weights.hidden() >= 1024 && weights.width() >= 256 &&
         workload.top_k * weights.width() >= 512;
}

}  // namespace

std::optional<Residuals> choose_float8_residuals(const ExpertWeights& weights, Workload workload) {
  const int64_t hidden = weights.hidden(), width = weights.width();
  if (weights.activation != Activation::kSwiglu || width % kStripColumns != 0 ||
      !is_worth_rounding(weights, workload)) {
    return {};
  }
  // A residual of the activations removes about as much error for its arithmetic, and the second
  // product has more time to spare. The input's residuals make up the rest.
  const double allowed = allowed_square(weights);
  const int down =
      std::min(blocks_to_refine(width, kSquareFromActivations, allowed - kSquareFromInput),
               room_for_residuals(width, 2 * width + kSpareBytes / 2 / workload.rows));
  const double left = kSquareFromActivations * std::max(0.0, 1 - 1.0 * down * kFloat8Block / width);
  const int up = blocks_to_refine(hidden, kSquareFromInput, allowed - left);
  if (up > room_for_residuals(hidden, 2 * hidden * workload.top_k)) return {};

  // With many residuals, this pays only once an expert outgrows a tile of expanded weights.
  const double extra_work = kFloat8Block * (2.0 * up / hidden + 1.0 * down / width) / 3;
  if (extra_work > 0.55 && workload.rows_per_expert < 160) return {};
  return Residuals{up, down};
}

}  // namespace moe::cuda
