// Random calls of each op. Braced lists draw their values in order, so a seed names one case.
#pragma once

#include <numeric>

#include "arena.h"
#include "core/ops.h"

namespace moe::cases {

inline Tensor logits(Draw& draw, int tokens, int experts) {
  const Tensor tensor = draw.floats({tokens, experts}, DType::kFloat32, -4, 4);
  for (int i = 0; i < tokens; i += 2) {
    const float special = draw.one_of<float>({NAN, INFINITY, -INFINITY, -0.0f, 0.0f});
    tensor.as<float>()[draw.between(0, tokens * experts - 1)] = special;
  }
  return tensor;
}

inline ops::Route route(Draw& draw) {
  const int groups = draw.one_of({1, 1, 3, 8}), size = draw.one_of({1, 2, 5, 16, 37, 512});
  const int kept = draw.between(1, groups), experts = groups * size;
  const int top_k = draw.between(1, std::min(kept * size, kMaxTopK));
  return {logits(draw, draw.between(0, 9), experts),
          draw.maybe_floats({experts}, DType::kFloat32, -1, 1),
          top_k,
          draw.one_of({"softmax", "sigmoid", "none"}),
          groups,
          kept,
          draw.coin(),
          2.5f,
          false};
}

inline ops::NoauxTc noaux_tc(Draw& draw) {
  const int tokens = draw.between(0, 9), experts = 4 * draw.between(2, 20);
  return {draw.floats({tokens, experts}, DType::kFloat32, 0, 1),
          logits(draw, tokens, experts),
          4,
          2,
          3,
          draw.coin(),
          1.0f};
}

inline ops::Dispatch dispatch(Draw& draw) {
  const int tokens = draw.between(0, 300), top_k = draw.between(1, 4);
  const int experts = top_k * draw.between(1, 19);
  const auto scale = draw.maybe_floats({experts}, DType::kFloat32, 0.001f, 2);
  const DType dtype = draw.float_dtype();
  return {draw.floats({tokens, draw.between(1, 200)}, dtype, -1, 1),
          logits(draw, tokens, experts),
          std::nullopt,
          scale,
          top_k,
          draw.coin(),
          scale ? draw.one_of({"w4a8", "w4afp8"}) : "w16a16",
          draw.coin()};
}

inline ops::Reduce reduce(Draw& draw) {
  const int tokens = draw.between(0, 40), top_k = draw.between(1, 9), hidden = draw.between(1, 150);
  const DType dtype = draw.float_dtype();
  return {draw.floats({50, hidden}, dtype, 0, 1),
          draw.floats({tokens, top_k}, DType::kFloat32, 0, 1),
          draw.indices({top_k, tokens}, -1, 49),
          draw.indices({tokens, top_k}, -1, 6),
          draw.maybe_floats({7, hidden}, dtype, 0, 1),
          draw.coin(),
          0.5f};
}

// Scales every 16-bit pattern, which must then round as the reference does.
inline ops::Reduce every_pattern(Draw& draw, DType dtype, float factor) {
  const Tensor rows = draw.tensor({1, 1 << 16}, dtype), first = draw.indices({1, 1}, 0, 0);
  std::iota(rows.as<uint16_t>(), rows.as<uint16_t>() + (1 << 16), 0);
  return {rows, draw.floats({1, 1}, DType::kFloat32, factor, factor), first, first, {}, false, 1};
}

inline ops::AlignBlockSize align(Draw& draw) {
  const int experts = draw.between(1, 70);
  return {draw.indices({draw.between(0, 99), 3}, -1, experts - 1), experts, draw.between(1, 20)};
}

struct Layer {
  DType dtype;
  int experts;
  int hidden;
  ExpertArguments weights;
};

inline Layer layer(Draw& draw, int experts) {
  const DType dtype = draw.float_dtype();
  ExpertArguments weights;
  weights.activation = draw.one_of({"swiglu", "swigluoai"});
  weights.quant_method =
      draw.one_of({"none", "none", "weight_only_int8", "weight_only_int4", "block_wise_fp8"});
  const WeightFormat format = parse_weight_format("", weights.quant_method);
  const bool integers = format == WeightFormat::kInt8 || format == WeightFormat::kInt4;
  const auto size = [&] { return integers ? 64 * draw.between(1, 3) : draw.between(1, 200); };
  const int hidden = std::max(size(), 16), width = size(), group = draw.one_of({64, 128, 192});

  const auto fill = [&](Matrices& matrix, OptionalTensor& scale, int inputs, int outputs) {
    const float limit = 2 / std::sqrt(inputs);
    if (format == WeightFormat::kDense) {
      matrix = draw.floats({experts, inputs, outputs}, dtype, -limit, limit);
      matrix.order = draw.one_of({Order::kContiguous, Order::kTransposed});
    } else if (integers) {
      const bool nibbles = format == WeightFormat::kInt4;
      matrix = draw.codes({experts, nibbles ? outputs / 2 : outputs, inputs}, DType::kInt8);
      scale = draw.floats({experts, ceil_div(inputs, group), outputs}, dtype, 0,
                          limit / (nibbles ? 8 : 128));
    } else {
      matrix = draw.codes({experts, outputs, inputs}, DType::kFloat8);
      scale =
          draw.floats({experts, ceil_div(outputs, kFloat8Block), ceil_div(inputs, kFloat8Block)},
                      DType::kFloat32, limit / 400, limit / 100);
    }
  };
  fill(weights.up_gate.weight, weights.up_gate.scale, hidden, 2 * width);
  fill(weights.down.weight, weights.down.scale, width, hidden);
  weights.up_gate.bias = draw.maybe_floats({experts, 2 * width}, dtype, -1, 1);
  weights.down.bias = draw.maybe_floats({experts, hidden}, dtype, -0.1f, 0.1f);
  return {dtype, experts, hidden, weights};
}

inline ops::Ffn ffn(Draw& draw) {
  const auto [dtype, experts, hidden, weights] = layer(draw, draw.between(1, 3));
  const int most = draw.one_of({2, 8, 20});
  const bool padded = draw.coin();
  const Tensor counts = draw.indices({experts}, 0, most, DType::kInt32);
  if (!padded) std::partial_sum(counts.as<int>(), counts.as<int>() + experts, counts.as<int>());
  return {draw.floats({experts, most, hidden}, dtype, -1, 1), counts, weights, padded};
}

inline ops::SharedExpert shared_expert(Draw& draw) {
  const Layer one = layer(draw, 1);
  return {draw.floats({draw.between(0, 9), one.hidden}, one.dtype, -1, 1), one.weights};
}

inline ops::Experts experts(Draw& draw) {
  const auto [dtype, experts, hidden, weights] = layer(draw, draw.between(1, 4));
  // The largest gives one expert more rows than a block holds.
  const int tokens = experts == 1 ? draw.one_of({70, 500}) : draw.one_of({0, 1, 3, 10, 40});
  const int top_k = draw.between(1, experts);
  return {draw.floats({tokens, hidden}, dtype, -1, 1),
          draw.indices({tokens, top_k}, -1, experts - 1),
          draw.floats({tokens, top_k}, DType::kFloat32, 0, 1),
          weights,
          experts > 1 && draw.coin()
              ? OptionalTensor(draw.indices({experts}, -1, experts - 1, DType::kInt32))
              : std::nullopt,
          draw.maybe_floats({tokens, hidden}, dtype, -0.1f, 0.1f)};
}

}  // namespace moe::cases
