// Turns any op of core/ops.h into Paddle's three callbacks. The same code serves both devices.
#pragma once

#include <vector>

#include "framework.h"
#include "paddle/common/enforce.h"
#include "thread_count.h"

// FastDeploy's macro, with a prefix of our own: Paddle aborts when a name is registered twice.
#define PD_BUILD_STATIC_OP(name) PD_BUILD_OP(fastdeploy_moe_##name)
#define PD_BUILD_STATIC_GRAD_OP(name) PD_BUILD_GRAD_OP(fastdeploy_moe_##name)

namespace moe::paddle_binding {

using Sizes = std::vector<int64_t>;
using Attributes = std::vector<paddle::any>;

// `tensor_at(i, in_place)` describes the i-th input, or returns nothing if it is absent.
template <class Op, class TensorAt>
Op parse(TensorAt tensor_at, const Attributes& attributes) {
  Op op{};
  for_each_argument(op, [&](auto& argument, size_t position) {
    using Argument = std::decay_t<decltype(argument)>;
    if constexpr (kIsTensor<Argument>) {
      assign(argument, Op::kInputs[position], tensor_at(position, kIsReadInPlace<Argument>));
    } else {
      argument = paddle::any_cast<Argument>(attributes[position - Op::kInputs.size()]);
    }
  });
  return op;
}

// Paddle picks the Python exception by the code.
[[noreturn]] inline void raise(common::ErrorCode code, std::string message) {
  throw common::enforce::EnforceNotMet(common::ErrorSummary(code, std::move(message)),
                                       "fastdeploy_moe", 0);
}

template <class Body>
auto with_paddle_errors(Body body) {
  try {
    return body();
  } catch (const ValueError& error) {
    raise(common::ErrorCode::INVALID_ARGUMENT, error.what());
  } catch (const TypeError& error) {
    raise(common::ErrorCode::INVALID_TYPE, error.what());
  }
}

// python/module.cc marks its calls with one attribute too many, and takes the core's own errors.
template <class Op>
void kernel(paddle::CustomOpKernelContext* context) {
  const auto run = [&] {
    Framework framework(*context);
    const auto tensor_at = [&](size_t i, bool in_place) {
      return framework.input(i, Op::kInputs[i], in_place);
    };
    Op op = parse<Op>(tensor_at, context->Attrs());
    execute(op, framework);
  };
  in_graph = context->Attrs().size() == Op::kOptions.size();
  in_graph ? with_paddle_errors(run) : run();
}

template <class Op>
std::vector<Sizes> infer_shapes(const std::vector<Sizes>& inputs,
                                const std::vector<std::vector<Sizes>>&,
                                const Attributes& attributes) {
  return with_paddle_errors([&] {
    // Paddle gives an absent input no axes.
    const auto tensor_at = [&](size_t i, bool) -> OptionalTensor {
      if (inputs[i].empty()) return std::nullopt;
      Tensor tensor;
      tensor.shape = Shape(inputs[i].data(), inputs[i].size());
      return tensor;
    };
    std::vector<Sizes> outputs;
    for (const Shape& shape : parse<Op>(tensor_at, attributes).output_shapes()) {
      outputs.emplace_back(shape.begin(), shape.end());
    }
    return outputs;
  });
}

template <class Op>
std::vector<paddle::DataType> infer_dtypes(const std::vector<paddle::DataType>& inputs,
                                           const std::vector<std::vector<paddle::DataType>>&,
                                           const Attributes& attributes) {
  return with_paddle_errors([&] {
    const auto tensor_at = [&](size_t i, bool) -> OptionalTensor {
      if (inputs[i] == paddle::DataType::UNDEFINED) return std::nullopt;
      Tensor tensor;
      tensor.dtype = from_paddle(inputs[i]);
      return tensor;
    };
    std::vector<paddle::DataType> outputs;
    for (DType dtype : parse<Op>(tensor_at, attributes).output_dtypes()) {
      outputs.push_back(to_paddle(dtype));
    }
    return outputs;
  });
}

template <class Op>
std::vector<std::string> input_names() {
  std::vector<std::string> names;
  Op op{};
  for_each_argument(op, [&](auto& argument, size_t position) {
    using Argument = std::decay_t<decltype(argument)>;
    if constexpr (kIsTensor<Argument>) {
      const char* name = Op::kInputs[position];
      names.push_back(kIsOptional<Argument> ? paddle::Optional(name) : name);
    }
  });
  return names;
}

constexpr const char* type_name(bool) { return "bool"; }
constexpr const char* type_name(int64_t) { return "int64_t"; }
constexpr const char* type_name(float) { return "float"; }
constexpr const char* type_name(const std::string&) { return "std::string"; }

// "name: type" for each option.
template <class Op>
std::vector<std::string> option_declarations() {
  std::vector<std::string> declarations;
  Op op{};
  for_each_argument(op, [&](auto& argument, size_t position) {
    if constexpr (!kIsTensor<std::decay_t<decltype(argument)>>) {
      const std::string name = Op::kOptions[position - Op::kInputs.size()];
      declarations.push_back(name + ": " + type_name(argument));
    }
  });
  return declarations;
}

}  // namespace moe::paddle_binding
