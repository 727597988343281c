#include "cuda/ffn/sm90/gemv/pace.cuh"

namespace moe::cuda::sm90::gemv {
namespace {

// Of one expert, with the scales that are large enough to matter.
double stored_bytes(const ExpertWeights& weights) {
  const FormatInfo info = describe(weights.format);
  double bytes = 0;
  for (const Projection& p : {weights.up_gate, weights.down}) {
    const int64_t groups = info.interleaved ? ceil_div(p.inputs, p.group_size) * p.outputs : 0;
    bytes += matrix_bytes(weights.format, p) +
             groups * (size_of(info.scale_dtype.value_or(weights.dtype)) + bool(p.zero_point));
  }
  return bytes;
}

}  // namespace

Traffic Traffic::of(const Gpu& gpu, const RoutedTokens& task) {
  // What a plain read reaches on an H100. Any faster, and the blocks race again.
  constexpr double kShareOfPeak = 0.94;
  const double rate = kShareOfPeak * gpu.peak_bytes_per_nanosecond();
  const double besides = (task.shared ? stored_bytes(*task.shared) : 0) - task.prefetched_bytes;
  return {float(stored_bytes(task.weights) / rate), float(besides / rate)};
}

}  // namespace moe::cuda::sm90::gemv
