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
          draw.one_of({"softmax", "sigmoid", "sqrt_softplus", "none"}),
          groups,
          kept,
          draw.coin(),
          2.5f,
          false,
          draw.one_of({"", "group_score=max"})};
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

// Scales every 16-bit pattern, which must then round alike on every path.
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

inline void fill(Draw& draw, ProjectionArguments& projection, const FormatInfo& info, DType dtype,
                 int experts, int inputs, int outputs, bool has_zero_points) {
  const float limit = 2 / std::sqrt(inputs), step = limit / (1 << (info.bits - 1));
  projection.bias = draw.maybe_floats({experts, outputs}, dtype, -0.1f, 0.1f);
  if (info.scales == ScaleLayout::kNone) {
    projection.weight = draw.floats({experts, inputs, outputs}, dtype, -limit, limit);
    projection.weight.order = draw.one_of({Order::kContiguous, Order::kTransposed});
    return;
  }
  const int64_t stored = info.interleaved ? round_up(inputs, kInterleavedRun) : inputs;
  projection.weight = draw.codes({experts, outputs / info.columns_per_row(), stored}, *info.dtype);
  const Shape columns = draw.coin() ? Shape{experts} : Shape{experts, outputs};
  if (info.scales == ScaleLayout::kFixedGroups) {
    const Shape shape{experts, inputs / info.least_group, outputs};
    const Tensor& scale = projection.scale.emplace(draw.tensor(shape, *info.scale_dtype));
    for (int64_t i = 0; i < count_of(shape); ++i) {  // about 1 in E4M3, or else about 1/64
      scale.as<uint8_t>()[i] =
          info.has_global_scale ? draw.between(48, 60) : draw.between(119, 122);
    }
    if (info.has_global_scale)
      projection.global_scale = draw.floats(columns, DType::kFloat32, 0, step);
    return;
  }
  Shape scales{experts, ceil_div(outputs, kFloat8Block), ceil_div(inputs, kFloat8Block)};
  if (info.scales == ScaleLayout::kBlocksOrColumns && draw.coin()) scales = columns;
  if (info.scales == ScaleLayout::kGroups) {
    scales = {experts, ceil_div(inputs, draw.one_of({info.least_group, 64, 128, inputs})), outputs};
  }
  projection.scale = draw.floats(scales, info.scale_dtype.value_or(dtype), 0, step);
  if (!has_zero_points) return;
  const Tensor& points = projection.zero_point.emplace(draw.tensor(scales, DType::kInt8));
  for (int64_t i = 0; i < count_of(scales); ++i) points.as<int8_t>()[i] = draw.between(-8, 8);
}

inline Layer layer(Draw& draw, int experts, DType dtype, int hidden_runs = 0) {
  static constexpr auto kActivations =
      std::apply([](auto... formula) { return std::array{formula.kInfo...}; }, formulas::All{});
  const ActivationInfo activation = kActivations[draw.between(0, kActivations.size() - 1)];
  using F = WeightFormat;
  const FormatInfo info = describe(draw.one_of({F::kDense, F::kDense, F::kInt8, F::kInt4, F::kInt4,
                                                F::kMxfp4, F::kNvfp4, F::kFp8, F::kBlockFp8}));
  const auto size = [&] {
    return info.interleaved ? info.size_multiple * draw.between(1, 192 / info.size_multiple)
                            : draw.between(16, 200);
  };
  const int hidden = size() + 64 * hidden_runs,
            width = size() / (info.interleaved ? 1 : draw.one_of({1, 16}));

  const bool has_zero_points = info.may_have_zero_points && draw.coin();
  ExpertArguments weights;
  weights.activation = activation.name;
  weights.quant_method = info.name;
  fill(draw, weights.up_gate, info, dtype, experts, hidden,
       (activation.layout == GateLayout::kUngated ? 1 : 2) * width, has_zero_points);
  fill(draw, weights.down, info, dtype, experts, width, hidden, has_zero_points);
  return {dtype, experts, hidden, weights};
}

inline Layer layer(Draw& draw, int experts) { return layer(draw, experts, draw.float_dtype()); }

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

// More inputs than one K block holds. One row has an outlier, which int16 is too coarse for.
inline ops::SharedExpert deep_expert(Draw& draw) {
  const Layer one = layer(draw, 1, DType::kBFloat16, 130);
  const Tensor x = draw.floats({draw.one_of({1, 5, 14, 33}), one.hidden}, one.dtype, -1, 1);
  numbers::store(x.data, one.dtype, 3, 3000);
  return {x, one.weights};
}

inline ops::Block block(Draw& draw) {
  const auto [dtype, experts, hidden, weights] = layer(draw, draw.between(2, 3));
  ops::Block op{};
  op.router.x = draw.floats({draw.one_of({1, 3, 50}), hidden}, dtype, -1, 1);
  op.router.gate_weight =
      draw.floats({hidden, experts}, draw.one_of({dtype, DType::kFloat32}), -0.2f, 0.2f);
  op.router.gate_weight.order = draw.one_of({Order::kContiguous, Order::kTransposed});
  op.route = {{}, {}, 2, "softmax", 1, 1, true, 1, false, ""};
  op.routed = weights;
  op.batch_invariant = draw.coin();
  return op;
}

}  // namespace moe::cases
