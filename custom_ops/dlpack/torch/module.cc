// The Framework for PyTorch, which never returns to Python within a call. It is a library of its
// own so that the kernels' library loads without PyTorch. It uses none of PyTorch's CUDA headers.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/headeronly/version.h>

#include "cpu/buffer_pool.h"
#include "dlpack/framework.h"

namespace moe {
namespace {

struct PooledAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < cpu::BufferPool::kLeastBytes) return c10::GetCPUAllocator()->allocate(bytes);
    using Buffer = std::shared_ptr<void>;
    auto* buffer = new Buffer(cpu::BufferPool::take(bytes));
    return {buffer->get(), buffer, [](void* held) { delete static_cast<Buffer*>(held); }, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} pooled_allocator;

using Modes = c10::impl::TorchDispatchModeTLS;

// In the order of DType.
constexpr at::ScalarType kTorchDTypes[] = {at::kBFloat16, at::kHalf, at::kFloat, at::kFloat8_e4m3fn,
                                           at::kChar,     at::kInt,  at::kLong,  at::kDouble,
                                           at::kShort,    at::kByte, at::kBool};

DType dtype_of(at::ScalarType type) {
  return DType(std::find(std::begin(kTorchDTypes), std::end(kTorchDTypes), type) - kTorchDTypes);
}

// False for fake, wrapped and lazily negated tensors, and for one whose use autograd must record.
bool is_plain(const at::Tensor& tensor) {
  const c10::DispatchKey key =
      (tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView -
       c10::autocast_dispatch_keyset)
          .highestPriorityTypeId();
  return (key == c10::DispatchKey::CPU || key == c10::DispatchKey::CUDA) &&
         !(c10::GradMode::is_enabled() && tensor.requires_grad());
}

bool is_tracing() {
  return Modes::get_mode(c10::impl::TorchDispatchModeKey::PROXY) ||
         Modes::get_mode(c10::impl::TorchDispatchModeKey::FAKE) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

class TorchFramework final : public Framework {
 public:
  explicit TorchFramework(bool dispatched)
      : dispatched_(dispatched), declined_(!dispatched && is_tracing()) {}

  OptionalTensor view(py::handle object, bool in_place) override {
    if (!THPVariable_Check(object.ptr())) return std::nullopt;
    const at::Tensor* tensor = &THPVariable_Unpack(object.ptr());
    declined_ = declined_ || !(dispatched_ || is_plain(*tensor));
    if (declined_) return Tensor{};
    if (!device_) device_ = tensor->device();

    const Shape shape(tensor->sizes().data(), tensor->dim());
    Order order = Order::kContiguous;
    if (!tensor->is_contiguous()) {
      if (in_place) {
        order = order_of(shape, tensor->strides().data());
      } else {
        tensor = &scratch_.emplace_back(tensor->contiguous());
      }
    }
    const Device device = tensor->is_cpu()    ? Device{Device::kCpu, 0}
                          : tensor->is_cuda() ? Device{Device::kCuda, int(tensor->get_device())}
                                              : Device{Device::kOther, 0};
    void* data = const_cast<void*>(tensor->const_data_ptr());
    return Tensor{"", shape, dtype_of(tensor->scalar_type()), device, data, order};
  }

  bool begin() override {
    // The CUDA allocator serves the current device and its current stream.
    if (!declined_ && device_->is_cuda()) guard_.reset_device(*device_);
    return !declined_;
  }

  void* new_output(const Shape& shape, DType dtype) override {
    const at::IntArrayRef sizes(shape.begin(), shape.end());
    return outputs_.emplace_back(empty(sizes, kTorchDTypes[int(dtype)])).mutable_data_ptr();
  }

  void* allocate(size_t bytes) override {
    return scratch_.emplace_back(empty({int64_t(bytes)}, at::kByte)).mutable_data_ptr();
  }

  CUstream_st* stream() const override {
    const c10::Stream current = c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(*device_);
    return static_cast<CUstream_st*>(current.native_handle());
  }

  py::list take_outputs() {
    py::list results(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      results[i] = py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(outputs_[i])));
    }
    return results;
  }

 private:
  // What at::empty does, without the dispatcher unless a TorchDispatchMode is watching.
  at::Tensor empty(at::IntArrayRef sizes, at::ScalarType dtype) const {
    const bool cuda = device_->is_cuda();
    if (Modes::stack_len() > 0 || !(cuda || device_->is_cpu())) {
      return at::empty(sizes, at::device(*device_).dtype(dtype));
    }
    c10::Allocator* allocator =
        cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : &pooled_allocator;
    const c10::DispatchKeySet keys(cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    return at::detail::empty_generic(sizes, allocator, keys, dtype, std::nullopt);
  }

  const bool dispatched_;
  bool declined_;
  std::optional<at::Device> device_;  // the first argument's
  c10::OptionalDeviceGuard guard_;
  c10::SmallVector<at::Tensor, 8> outputs_, scratch_;
};

// Unless it comes from PyTorch's dispatcher, a call that needs the dispatcher gives no outputs.
template <bool kDispatched>
py::list run(const py::capsule& entry, const py::tuple& arguments) {
  TorchFramework framework(kDispatched);
  Entry::of(entry).run(framework, arguments);
  return framework.take_outputs();
}

void translate_torch_errors(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(thrown);
  } catch (const python_error&) {
    torch::translate_exception_to_python(thrown);
  }
}

}  // namespace
}  // namespace moe

PYBIND11_MODULE(_torch_ops, module) {
  pybind11::register_local_exception_translator(moe::translate_type_error);
  pybind11::register_local_exception_translator(moe::translate_torch_errors);
  module.attr("TORCH_VERSION") = TORCH_VERSION;
  module.def("try_run", moe::run<false>);
  module.def("run_dispatched", moe::run<true>);
}
