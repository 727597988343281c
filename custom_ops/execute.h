// Runs one op: check, allocate, and hand the task to the device's back end. Both bindings use it.
#pragma once

#include <chrono>
#include <type_traits>

#include "core/compat_ops.h"
#include "core/ops.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace moe {
namespace ops {
using All =
    std::tuple<RouterLogits, Route, TopkSelect, NoauxTc, Dispatch, Ffn, SharedExpert, Reduce,
               Experts, AlignBlockSize, RouteV2, FfnV2, SharedExpertV2, ExpertsV2, Block,
               FusedExpertMoe, IncubateFusedMoe, IncubateDispatch, IncubateFfn, IncubateReduce>;
}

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

// Each binding's library has its own. The time tells which of them ran the thread's last op.
struct LastOp {
  Device::Kind device = Device::kCpu;
  int64_t time = 0;

  std::string choice() const {
#ifdef MOE_WITH_CUDA
    if (device == Device::kCuda) return cuda::last_choice();
#endif
    return cpu::last_choice();
  }
};
inline thread_local LastOp last_op;

// An op makes one task, or a tuple of them to run in order.
template <class Task, class Run>
void for_each_task(const Task& task, Run run) {
  run(task);
}

template <class... Tasks, class Run>
void for_each_task(const std::tuple<Tasks...>& tasks, Run run) {
  (run(std::get<Tasks>(tasks)), ...);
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
  last_op = {device.kind, std::chrono::steady_clock::now().time_since_epoch().count()};
  if (device.kind == Device::kCpu) {
    return for_each_task(op.task(outputs), [&](const auto& task) { cpu::run(task, framework); });
  }
#ifdef MOE_WITH_CUDA
  if (device.kind == Device::kCuda) {
    const cuda::Queue queue{device.index, framework.stream()};
    return for_each_task(op.task(outputs),
                         [&](const auto& task) { cuda::run(task, framework, queue); });
  }
#endif
  fail(Op::kInputs[0], " is on ", device,
       ", which this build of fastdeploy_moe has no kernels for");
}

}  // namespace moe
