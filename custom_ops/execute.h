// Runs one op: check, allocate, and hand the task to the device's back end. Both bindings use it.
#pragma once

#include <type_traits>

#include "core/ops.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace moe {

// Calls visit(argument, position) for each of the op's arguments, in order.
template <class Op, class Visit>
void for_each_argument(Op& op, Visit&& visit) {
  std::apply(
      [&](auto&... arguments) {
        size_t position = 0;
        (visit(arguments, position++), ...);
      },
      op.arguments());
}

template <class Argument>
inline constexpr bool kIsOptional =
    std::is_same_v<Argument, OptionalTensor> || std::is_same_v<Argument, OptionalMatrices>;

template <class Argument>
inline constexpr bool kIsTensor = std::is_base_of_v<Tensor, Argument> || kIsOptional<Argument>;

// A binding passes these on as they lie, and makes all other tensors contiguous.
template <class Argument>
inline constexpr bool kIsReadInPlace =
    std::is_same_v<Argument, Matrices> || std::is_same_v<Argument, OptionalMatrices>;

template <class Kind>
void assign(std::optional<Kind>& argument, const char* name, const OptionalTensor& given) {
  if (!given) return;
  argument.emplace() = *given;
  argument->name = name;
}

inline void assign(Tensor& argument, const char* name, const OptionalTensor& given) {
  require<TypeError>(given.has_value(), name, " must be a tensor with axes, but is None or 0-D");
  argument = *given;
  argument.name = name;
}

template <class Op>
Device common_device(Op& op) {
  const Tensor& first = std::get<0>(op.arguments());
  for_each_argument(op, [&](auto& argument, size_t) {
    const Tensor* tensor = nullptr;
    using Argument = std::decay_t<decltype(argument)>;
    if constexpr (std::is_base_of_v<Tensor, Argument>) tensor = &argument;
    if constexpr (kIsOptional<Argument>) tensor = argument ? &*argument : nullptr;
    if (tensor && !(tensor->device == first.device)) {
      fail(tensor->name, " must be on ", first.device, " like ", first.name, ", but is on ",
           tensor->device);
    }
  });
  return first.device;
}

// `Framework` is a Workspace that also has:
//   void* new_output(const Shape&, DType)   allocates the next output on the inputs' device
//   CUstream_st* stream()                   the inputs' stream (only with MOE_WITH_CUDA)
template <class Op, class Framework>
void execute(Op& op, Framework& framework) {
  const auto shapes = op.output_shapes();
  const auto dtypes = op.output_dtypes();
  const Device device = common_device(op);

  ops::Outputs<std::tuple_size_v<decltype(shapes)>> outputs;
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = {"", shapes[i], dtypes[i], device, framework.new_output(shapes[i], dtypes[i])};
  }
  if (device.kind == Device::kCpu) return cpu::run(op.task(outputs), framework);
#ifdef MOE_WITH_CUDA
  if (device.kind == Device::kCuda) {
    return cuda::run(op.task(outputs), framework, {device.index, framework.stream()});
  }
#endif
  fail(Op::kInputs[0], " is on ", device,
       ", which this build of fastdeploy_moe has no kernels for");
}

}  // namespace moe
