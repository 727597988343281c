#include "core/weight_arguments.h"

#include "core/checks.h"

namespace moe {
namespace {

// weight_quantize interleaves its output in runs of this many inputs.
constexpr int64_t kIntegerTile = 64;

Activation parse_activation(const std::string& text) {
  return parse_mode<Activation>(
      "activation", text, {{"swiglu", Activation::kSwiglu}, {"swigluoai", Activation::kSwigluOai}});
}

int64_t blocks_of(int64_t size, int64_t block) {
  return size == kUnknown ? kUnknown : ceil_div(size, block);
}

Shape stored_shape(WeightFormat format, int64_t experts, int64_t inputs, int64_t outputs) {
  if (format == WeightFormat::kPlain) return {experts, inputs, outputs};
  return {experts, format == WeightFormat::kInt4 ? blocks_of(outputs, 2) : outputs, inputs};
}

int64_t width_of(const Tensor& down, WeightFormat format) {
  return down.shape[format == WeightFormat::kPlain ? 1 : 2];
}

// With a single group of 128, groups of 128 and one scale per channel are the same thing.
int64_t group_size_of(const Tensor& scale, int64_t inputs) {
  if (scale.shape.rank() != 3 || scale.shape[1] == 1) return inputs;
  return agree(scale.shape[1], blocks_of(inputs, 64)) ? 64 : 128;
}

void check_scale(const OptionalTensor& scale, const char* name, const std::string& quant_method,
                 WeightFormat format, int64_t experts, int64_t inputs, int64_t outputs) {
  if (format == WeightFormat::kPlain) {
    require(!scale, name, " must be None with quant_method '", quant_method, "', but was given");
    return;
  }
  require(scale.has_value(), name, " is needed by quant_method '", quant_method, "', but is None");
  if (format == WeightFormat::kFloat8) {
    expect_shape(*scale, "[E, ceil(N/128), ceil(K/128)]",
                 {experts, blocks_of(outputs, kFloat8Block), blocks_of(inputs, kFloat8Block)});
  } else if (scale->shape.rank() == 3) {
    expect_shape(*scale, "[E, K/g, N] with g = 64 or 128",
                 {experts, blocks_of(inputs, group_size_of(*scale, inputs)), outputs});
  } else {
    expect_shape(*scale, "[E, N]", {experts, outputs});
  }
}

}  // namespace

WeightFormat parse_weight_format(const char* name, const std::string& text) {
  require(text != "w4a8" && text != "w4afp8", name, " '", text,
          "' is not supported: its weights have no kernel yet");
  return parse_mode<WeightFormat>(name, text,
                                  {{"none", WeightFormat::kPlain},
                                   {"None", WeightFormat::kPlain},
                                   {"w16a16", WeightFormat::kPlain},
                                   {"weight_only_int8", WeightFormat::kInt8},
                                   {"weight_only_int4", WeightFormat::kInt4},
                                   {"block_wise_fp8", WeightFormat::kFloat8}});
}

int64_t WeightArguments::check_shapes(const Tensor& input) const {
  const WeightFormat format = parse_weight_format("quant_method", quant_method);
  parse_activation(activation);
  const bool plain = format == WeightFormat::kPlain;
  const bool nibbles = format == WeightFormat::kInt4;
  const char* up_gate_layout = plain ? "[E, H, 2I]" : nibbles ? "[E, I, H]" : "[E, 2I, H]";
  const char* down_layout = plain ? "[E, I, H]" : nibbles ? "[E, H/2, I]" : "[E, H, I]";
  expect_rank(up_gate, up_gate_layout, 3);
  expect_rank(down, down_layout, 3);

  const int64_t experts = either_known(up_gate.shape[0], down.shape[0]);
  const int64_t hidden = either_known(input.shape.back(), up_gate.shape[plain ? 1 : 2]);
  expect_expert_count(up_gate.name, experts);
  // If the first matrix fits the input, trust its I, so that a mistake in the second is named.
  int64_t width = width_of(down, format);
  const int64_t columns = product(up_gate.shape[plain ? 2 : 1], nibbles ? 2 : 1);
  if (agree(up_gate.shape[plain ? 1 : 2], hidden) && columns % 2 == 0) width = columns / 2;
  const int64_t both_widths = product(width, 2);
  expect_shape(up_gate, up_gate_layout, stored_shape(format, experts, hidden, both_widths));
  expect_shape(down, down_layout, stored_shape(format, experts, width, hidden));
  require(width != 0, down.name, " must have I >= 1, but has shape ", down.shape);

  if (format == WeightFormat::kInt8 || nibbles) {
    const auto fits = [](int64_t size) { return size == kUnknown || size % kIntegerTile == 0; };
    require(fits(hidden) && fits(width), "quant_method '", quant_method,
            "' needs H and I to be multiples of ", kIntegerTile, ", but H = ", hidden,
            " and I = ", width);
  }
  check_scale(up_gate_scale, "up_gate_proj_scale", quant_method, format, experts, hidden,
              both_widths);
  check_scale(down_scale, "down_proj_scale", quant_method, format, experts, width, hidden);
  expect_expert_bias(up_gate_bias, "[E, 2I]", experts, both_widths);
  expect_expert_bias(down_bias, "[E, H]", experts, hidden);
  return experts;
}

void WeightArguments::check_dtypes(const Tensor& input) const {
  expect_activation_dtype(input);
  const WeightFormat format = parse_weight_format("quant_method", quant_method);
  const DType stored = format == WeightFormat::kPlain    ? input.dtype
                       : format == WeightFormat::kFloat8 ? DType::kFloat8
                                                         : DType::kInt8;
  const DType scale = format == WeightFormat::kFloat8 ? DType::kFloat32 : input.dtype;
  expect_dtype(up_gate, {stored});
  expect_dtype(down, {stored});
  expect_dtype(up_gate_bias, {input.dtype});
  expect_dtype(down_bias, {input.dtype});
  expect_dtype(up_gate_scale, {scale});
  expect_dtype(down_scale, {scale});
}

ExpertWeights WeightArguments::view(const Tensor& input) const {
  if (input.device.kind == Device::kCuda) {
    require<TypeError>(input.dtype != DType::kFloat32, input.name,
                       " must be bfloat16 or float16 on a GPU, but is float32");
  }
  const WeightFormat format = parse_weight_format("quant_method", quant_method);
  const int64_t hidden = input.shape.back();
  const int64_t width = width_of(down, format);
  const auto projection = [](int64_t inputs, int64_t outputs, const Tensor& weight,
                             const OptionalTensor& bias, const OptionalTensor& scale) {
    return Projection{inputs,
                      outputs,
                      weight.data,
                      data_or_null(bias),
                      data_or_null(scale),
                      scale ? group_size_of(*scale, inputs) : 0};
  };
  return {static_cast<int>(up_gate.shape[0]),
          input.dtype,
          format,
          parse_activation(activation),
          projection(hidden, 2 * width, up_gate, up_gate_bias, up_gate_scale),
          projection(width, hidden, down, down_bias, down_scale)};
}

}  // namespace moe
