#include "core/expert_arguments.h"

#include "core/checks.h"
#include "core/options.h"

namespace moe {
namespace {

Activation parse_activation(const std::string& name, Options& options) {
  static constexpr auto kInfos =
      std::apply([](auto... formula) { return std::array{formula.kInfo...}; }, formulas::All{});
  const int formula = index_of_name(
      "activation", name, [](size_t i) { return i < kInfos.size() ? kInfos[i].name : nullptr; });
  const ActivationInfo& info = kInfos[formula];
  Activation activation{formula, info.layout, {}};
  if (const auto layout =
          info.layout == GateLayout::kUngated ? std::nullopt : options.take("gate_layout")) {
    activation.layout = parse_mode<GateLayout>(
        "gate_layout", *layout,
        {{"halves", GateLayout::kHalves}, {"interleaved", GateLayout::kInterleaved}});
  }
  for (int i = 0; i < kMaxActivationParameters && info.parameters[i].name; ++i) {
    const auto [key, fallback] = info.parameters[i];
    activation.parameters[i] = options.take_positive(key, fallback);
  }
  return activation;
}

// What the three strings say.
struct Settings {
  WeightFormat format;
  FormatInfo info;
  WeightLayout layout;  // of the weights' shapes
  Activation activation;

  explicit Settings(const ExpertArguments& arguments)
      : format(parse_weight_format("quant_method", arguments.quant_method)),
        info(describe(format)),
        layout(info.layout.value_or(WeightLayout::kKN)) {
    Options options(arguments.options);
    activation = parse_activation(arguments.activation, options);
    if (const auto text = options.take("weight_layout")) {
      layout = parse_mode<WeightLayout>("layout", *text,
                                        {{"kn", WeightLayout::kKN}, {"nk", WeightLayout::kNK}});
      require(layout == info.layout.value_or(layout), "layout '", *text,
              "' does not exist for quant_method '", info.name, "'");
    }
    options.expect_all_taken();
  }

  int input_axis() const { return layout == WeightLayout::kKN ? 1 : 2; }
  int64_t stored_inputs_of(const Tensor& weight) const { return weight.shape[input_axis()]; }
  int64_t stored_inputs(int64_t inputs) const {
    return info.interleaved && inputs != kUnknown ? round_up(inputs, kInterleavedRun) : inputs;
  }
  int64_t outputs_of(const Tensor& weight) const {
    return product(weight.shape[3 - input_axis()], info.columns_per_row());
  }
};

// A size, and how a message spells it.
struct Axis {
  int64_t size;
  int widths;  // how many times I it is, or 0 for H

  std::string spelled(int divisor = 1) const {
    const std::string letter = widths ? "I" : "H";
    const int times = std::max(widths, 1);
    if (times == divisor) return letter;
    return divisor > 1 ? letter + "/" + std::to_string(divisor) : std::to_string(times) + letter;
  }
};

int64_t blocks_of(int64_t size, int64_t block) {
  return size == kUnknown ? kUnknown : ceil_div(size, block);
}

// The least that gives so many groups. A single group is the same as one scale a column.
int64_t group_size_of(const Tensor& scale, const FormatInfo& info, int64_t inputs) {
  if (info.scales == ScaleLayout::kFixedGroups) return info.least_group;
  if (info.scales != ScaleLayout::kGroups) return 0;
  if (scale.shape.rank() != 3 || scale.shape[1] == 1) return inputs;
  int size = info.least_group;
  while (size < 128 && !agree(scale.shape[1], blocks_of(inputs, size))) size *= 2;
  return size;
}

bool holds_column_scales(const OptionalTensor& scale, const FormatInfo& info, int64_t outputs) {
  if (info.scales != ScaleLayout::kBlocksOrColumns) return false;
  const Shape& shape = scale->shape;
  return shape.rank() != 3 || (shape[1] == outputs && shape[2] == 1);
}

ColumnScales column_scales_of(const Tensor& scale, int64_t outputs) {
  const int per_expert = scale.shape.rank() == 1 ? 1 : scale.shape[1];
  return {scale.as<float>(), per_expert, int(outputs / per_expert)};
}

std::string spell_weight(const Settings& settings, Axis inputs, Axis outputs) {
  const std::string k = inputs.spelled(), n = outputs.spelled(settings.info.columns_per_row());
  return "[E, " + (settings.layout == WeightLayout::kKN ? k + ", " + n : n + ", " + k) + "]";
}

void check_weight(const Tensor& weight, const Settings& settings, int64_t experts, Axis inputs,
                  Axis outputs) {
  const int64_t rows = blocks_of(outputs.size, settings.info.columns_per_row()),
                stored = settings.stored_inputs(inputs.size);
  const Shape expected = settings.layout == WeightLayout::kKN ? Shape{experts, stored, rows}
                                                              : Shape{experts, rows, stored};
  if (agree(weight.shape, expected)) return;
  expect_shape(weight, spell_weight(settings, inputs, outputs).c_str(), expected);
}

// "down_proj_" for down_proj_weight: an absent tensor has no name of its own.
std::string_view stem_of(const Tensor& weight) {
  const std::string_view name = weight.name;
  return name.substr(0, name.rfind('_') + 1);
}

void expect_absent(const OptionalTensor& tensor, const FormatInfo& info) {
  if (!tensor) return;
  fail(tensor->name, " must be None with quant_method '", info.name, "', but was given");
}

void expect_present(const OptionalTensor& tensor, const Tensor& weight, const char* part,
                    const FormatInfo& info) {
  require(tensor.has_value(), stem_of(weight), part, " is needed by quant_method '", info.name,
          "', but is None");
}

void check_column_scales(const Tensor& scale, int64_t experts, int64_t outputs, bool has_halves) {
  const Shape& shape = scale.shape;
  if (agree(shape, {experts}) || agree(shape, {experts, 1})) return;
  if (agree(shape, {experts, outputs, 1})) return;
  if (has_halves && agree(shape, {experts, 2})) return;
  expect_shape(scale, has_halves ? "[E], [E, 2] or [E, N]" : "[E] or [E, N]", {experts, outputs});
}

void check_scales(const ProjectionArguments& projection, const FormatInfo& info, int64_t experts,
                  int64_t inputs, int64_t outputs, bool has_halves) {
  const auto& [weight, bias, scale, zero_point, global_scale] = projection;
  if (!info.may_have_zero_points) expect_absent(zero_point, info);
  if (info.has_global_scale) {
    expect_present(global_scale, weight, "global_scale", info);
    check_column_scales(*global_scale, experts, outputs, has_halves);
  } else {
    expect_absent(global_scale, info);
  }
  if (info.scales != ScaleLayout::kNone) expect_present(scale, weight, "scale", info);
  if (zero_point) expect_shape(*zero_point, "that of the scale,", scale->shape);
  if (holds_column_scales(scale, info, outputs))
    return check_column_scales(*scale, experts, outputs, has_halves);

  const auto groups = [&] {
    return Shape{experts, blocks_of(inputs, group_size_of(*scale, info, inputs)), outputs};
  };
  switch (info.scales) {
    case ScaleLayout::kNone:
      return expect_absent(scale, info);
    case ScaleLayout::kGroups:
      if (scale->shape.rank() != 3) return expect_shape(*scale, "[E, N]", {experts, outputs});
      return expect_shape(*scale,
                          info.least_group == 32 ? "[E, K/g, N] with g = 32, 64 or 128"
                                                 : "[E, K/g, N] with g = 64 or 128",
                          groups());
    case ScaleLayout::kFixedGroups:
      return expect_shape(*scale, info.least_group == 32 ? "[E, K/32, N]" : "[E, K/16, N]",
                          groups());
    case ScaleLayout::kBlocks:
    case ScaleLayout::kBlocksOrColumns:
      return expect_shape(
          *scale, "[E, ceil(N/128), ceil(K/128)]",
          {experts, blocks_of(outputs, kFloat8Block), blocks_of(inputs, kFloat8Block)});
  }
}

}  // namespace

// A copy would cost far more than the call, every time.
WeightLayout layout_in_memory(const Matrices& weight, WeightLayout shaped, bool may_be_transposed) {
  if (weight.order == Order::kContiguous) return shaped;
  require(weight.order == Order::kTransposed && may_be_transposed, weight.name,
          " must be contiguous",
          may_be_transposed ? ", or a transposed view of a tensor that is," : "",
          " since weights are read in place: call contiguous() on it once");
  return shaped == WeightLayout::kKN ? WeightLayout::kNK : WeightLayout::kKN;
}

WeightFormat parse_weight_format(const char* name, const std::string& text) {
  // Paddle's and FastDeploy's words for unquantised weights.
  if (text == "None" || text == "w16a16") return WeightFormat::kDense;
  require(text != "w4a8" && text != "w4afp8", name, " '", text,
          "' is not supported: its weights have no kernel yet");
  return WeightFormat(
      index_of_name(name, text, [](size_t i) { return describe(WeightFormat(i)).name; }));
}

int64_t ExpertArguments::check_shapes(const Tensor& input) const {
  const Settings settings(*this);
  const int per_feature = settings.activation.columns_per_feature();
  Axis hidden{input.shape.back(), 0}, width{kUnknown, 1}, columns{kUnknown, per_feature};
  if (up_gate.weight.shape.rank() != 3 || down.weight.shape.rank() != 3) {
    expect_rank(up_gate.weight, spell_weight(settings, hidden, columns).c_str(), 3);
    expect_rank(down.weight, spell_weight(settings, width, hidden).c_str(), 3);
  }

  const int64_t experts = either_known(up_gate.weight.shape[0], down.weight.shape[0]);
  expect_expert_count(up_gate.weight.name, experts);
  hidden.size = either_known(hidden.size, settings.outputs_of(down.weight));
  // If the first matrix fits the input, trust its I, so that a mistake in the second is named.
  const int64_t given = settings.outputs_of(up_gate.weight);
  const bool trusted =
      agree(settings.stored_inputs_of(up_gate.weight), settings.stored_inputs(hidden.size)) &&
      given != kUnknown && given % per_feature == 0;
  width.size = trusted ? given / per_feature : settings.stored_inputs_of(down.weight);
  columns.size = product(width.size, per_feature);
  check_weight(up_gate.weight, settings, experts, hidden, columns);
  check_weight(down.weight, settings, experts, width, hidden);
  require(width.size != 0, down.weight.name, " must have I >= 1, but has shape ",
          down.weight.shape);

  const FormatInfo& info = settings.info;
  const auto fits = [&](Axis axis) {
    return axis.size == kUnknown || axis.size % info.size_multiple == 0;
  };
  require(fits(hidden) && fits(width), "quant_method '", info.name,
          "' needs H and I to be multiples of ", info.size_multiple, ", but H = ", hidden.size,
          " and I = ", width.size);
  check_scales(up_gate, info, experts, hidden.size, columns.size,
               settings.activation.layout == GateLayout::kHalves);
  check_scales(down, info, experts, width.size, hidden.size, false);
  require(up_gate.zero_point.has_value() == down.zero_point.has_value(), stem_of(up_gate.weight),
          "zero_point and ", stem_of(down.weight), "zero_point must be given together");
  expect_expert_bias(up_gate.bias, per_feature == 2 ? "[E, 2I]" : "[E, I]", experts, columns.size);
  expect_expert_bias(down.bias, "[E, H]", experts, hidden.size);
  return experts;
}

void ExpertArguments::check_dtypes(const Tensor& input) const {
  expect_activation_dtype(input);
  const FormatInfo info = describe(parse_weight_format("quant_method", quant_method));
  for (const ProjectionArguments* projection : {&up_gate, &down}) {
    expect_dtype(projection->weight, {info.dtype.value_or(input.dtype)});
    expect_dtype(projection->bias, {input.dtype});
    expect_dtype(projection->scale, {info.scale_dtype.value_or(input.dtype)});
    expect_dtype(projection->zero_point, {DType::kInt8});
    expect_dtype(projection->global_scale, {DType::kFloat32});
  }
}

ExpertWeights ExpertArguments::view(const Tensor& input) const {
  if (input.device.kind == Device::kCuda) {
    require<TypeError>(input.dtype != DType::kFloat32, input.name,
                       " must be bfloat16 or float16 on a GPU, but is float32");
  }
  const Settings settings(*this);
  const FormatInfo& info = settings.info;
  const auto view_of = [&](const ProjectionArguments& from, int64_t inputs) {
    Projection projection;
    projection.inputs = inputs;
    projection.outputs = settings.outputs_of(from.weight);
    projection.weight = from.weight.data;
    projection.layout = layout_in_memory(from.weight, settings.layout, !info.layout);
    projection.bias = data_or_null(from.bias);
    projection.zero_point = data_or_null<int8_t>(from.zero_point);
    if (holds_column_scales(from.scale, info, projection.outputs)) {
      projection.column_scales = column_scales_of(*from.scale, projection.outputs);
    } else if (from.scale) {
      projection.scale = from.scale->data;
      projection.group_size = group_size_of(*from.scale, info, inputs);
    }
    if (from.global_scale)
      projection.column_scales = column_scales_of(*from.global_scale, projection.outputs);
    return projection;
  };
  const int64_t width =
      settings.outputs_of(up_gate.weight) / settings.activation.columns_per_feature();
  return {static_cast<int>(up_gate.weight.shape[0]),
          input.dtype,
          settings.format,
          settings.activation,
          view_of(up_gate, input.shape.back()),
          view_of(down, width)};
}

}  // namespace moe
