// Turns any op of core/ops.h into Paddle's three callbacks. The same code serves both devices.
#pragma once

#include <vector>

#include "execute.h"
#include "paddle/common/ddim.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

// FastDeploy's macro, with a prefix of our own: Paddle aborts when a name is registered twice.
#define PD_BUILD_STATIC_OP(name) PD_BUILD_OP(fastdeploy_moe_##name)
#define PD_BUILD_STATIC_GRAD_OP(name) PD_BUILD_GRAD_OP(fastdeploy_moe_##name)

namespace moe::paddle_binding {

using Sizes = std::vector<int64_t>;
using Attributes = std::vector<paddle::any>;

// In the order of DType.
inline constexpr paddle::DataType kPaddleDTypes[] = {
    paddle::DataType::BFLOAT16,      paddle::DataType::FLOAT16, paddle::DataType::FLOAT32,
    paddle::DataType::FLOAT8_E4M3FN, paddle::DataType::INT8,    paddle::DataType::INT32,
    paddle::DataType::INT64,         paddle::DataType::FLOAT64, paddle::DataType::INT16,
    paddle::DataType::UINT8,         paddle::DataType::BOOL};

inline paddle::DataType to_paddle(DType dtype) { return kPaddleDTypes[static_cast<int>(dtype)]; }

inline DType from_paddle(paddle::DataType dtype) {
  return DType(std::find(std::begin(kPaddleDTypes), std::end(kPaddleDTypes), dtype) -
               kPaddleDTypes);
}

inline Tensor view_of(const paddle::Tensor& tensor) {
  const auto& sizes = tensor.dims();
  const Device device = tensor.is_cpu()   ? Device{Device::kCpu, 0}
                        : tensor.is_gpu() ? Device{Device::kCuda, tensor.place().GetDeviceId()}
                                          : Device{Device::kOther, 0};
  return Tensor{"", Shape(sizes.Get(), sizes.size()), from_paddle(tensor.dtype()), device,
                tensor.numel() ? const_cast<void*>(tensor.data()) : nullptr};
}

// `tensor_at(i)` describes the i-th input, or returns nothing if it is absent.
template <class Op, class TensorAt>
Op parse(TensorAt tensor_at, const Attributes& attributes) {
  Op op{};
  for_each_argument(op, [&](auto& argument, size_t position) {
    using Argument = std::decay_t<decltype(argument)>;
    if constexpr (kIsTensor<Argument>) {
      assign(argument, Op::kInputs[position], tensor_at(position));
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

class Framework final : public Workspace {
 public:
  explicit Framework(paddle::CustomOpKernelContext& context) : context_(context) {}

  // A predictor passes a strided tensor on as it is.
  OptionalTensor input(size_t position) {
    const paddle::Tensor& tensor = context_.InputAt(position);
    if (!tensor.defined()) return std::nullopt;
    if (tensor.is_contiguous()) return view_of(tensor);
    return view_of(scratch_.emplace_back(paddle::Tensor(tensor).contiguous()));
  }

  void* new_output(const Shape& shape, DType dtype) {
    paddle::Tensor tensor = empty(Sizes(shape.begin(), shape.end()), to_paddle(dtype));
    paddle::AssignTensorImpl(tensor, context_.MutableOutputAt(outputs_++));
    return tensor.numel() ? tensor.data() : nullptr;
  }

  void* allocate(size_t bytes) override {
    if (bytes == 0) return nullptr;
    return scratch_.emplace_back(empty({int64_t(bytes)}, paddle::DataType::UINT8)).data();
  }

#ifdef MOE_WITH_CUDA
  CUstream_st* stream() const { return context_.InputAt(0).stream(); }
#endif

 private:
  paddle::Tensor empty(const Sizes& sizes, paddle::DataType dtype) const {
    return paddle::experimental::empty(sizes, dtype, context_.InputAt(0).place());
  }

  paddle::CustomOpKernelContext& context_;
  std::vector<paddle::Tensor> scratch_;
  size_t outputs_ = 0;
};

template <class Op>
void kernel(paddle::CustomOpKernelContext* context) {
  with_paddle_errors([&] {
    Framework framework(*context);
    Op op = parse<Op>([&](size_t i) { return framework.input(i); }, context->Attrs());
    execute(op, framework);
  });
}

template <class Op>
std::vector<Sizes> infer_shapes(const std::vector<Sizes>& inputs,
                                const std::vector<std::vector<Sizes>>&,
                                const Attributes& attributes) {
  return with_paddle_errors([&] {
    // Paddle gives an absent input no axes.
    const auto tensor_at = [&](size_t i) -> OptionalTensor {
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
    const auto tensor_at = [&](size_t i) -> OptionalTensor {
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
