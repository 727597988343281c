// Paddle's tensors, memory and streams, as execute() needs them.
#pragma once

#include <optional>
#include <vector>

#include "device.h"
#include "execute.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace moe::paddle_binding {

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
  const Shape shape(sizes.Get(), sizes.size());
  const Device device = tensor.is_cpu()   ? Device{Device::kCpu, 0}
                        : tensor.is_gpu() ? Device{Device::kCuda, tensor.place().GetDeviceId()}
                                          : Device{Device::kOther, 0};
  return Tensor{
      "",
      shape,
      from_paddle(tensor.dtype()),
      device,
      tensor.numel() ? const_cast<void*>(tensor.data()) : nullptr,
      tensor.is_contiguous() ? Order::kContiguous : order_of(shape, tensor.strides().Get())};
}

// Serves one call.
class Framework final : public Workspace {
 public:
  explicit Framework(paddle::CustomOpKernelContext& context) : context_(context) {}

  OptionalTensor input(size_t position, const char* name, bool in_place) {
    const paddle::Tensor& tensor = context_.InputAt(position);
    if (!tensor.defined()) return std::nullopt;
    require(tensor.numel() == 0 || tensor.initialized(), name,
            " must hold data, but is uninitialised");
    const Tensor view = view_of(tensor);
    if (in_place || view.order == Order::kContiguous) return view;
    return view_of(scratch_.emplace_back(contiguous_copy(tensor)));
  }

  void* new_output(const Shape& shape, DType dtype) {
    paddle::Tensor tensor = empty(device(), shape, to_paddle(dtype));
    paddle::AssignTensorImpl(tensor, context_.MutableOutputAt(outputs_++));
    return tensor.numel() ? tensor.data() : nullptr;
  }

  void* allocate(size_t bytes) override {
    if (bytes == 0) return nullptr;
    return scratch_.emplace_back(empty(device(), {int64_t(bytes)}, paddle::DataType::UINT8)).data();
  }

#ifdef MOE_WITH_CUDA
  CUstream_st* stream() { return stream_of(device()); }
#endif

 private:
  const phi::DeviceContext& device() {
    if (!device_) device_ = &context_for(context_.InputAt(0).place());
    return *device_;
  }

  paddle::CustomOpKernelContext& context_;
  const phi::DeviceContext* device_ = nullptr;
  std::vector<paddle::Tensor> scratch_;
  size_t outputs_ = 0;
};

}  // namespace moe::paddle_binding
