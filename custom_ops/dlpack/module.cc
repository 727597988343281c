// The ops of core/ops.h for any DLPack tensor. Each takes (allocate, stream, *arguments), where
// tensors are DLPack capsules and allocate(shape, dtype) returns the address of a new tensor.
#include <dlpack.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "execute.h"

namespace py = pybind11;

namespace moe {
namespace {

DType dtype_of(DLDataType type) {
  // In the order of DType.
  constexpr std::pair<int, int> kCodesAndBits[] = {
      {kDLBfloat, 16}, {kDLFloat, 16}, {kDLFloat, 32}, {kDLFloat8_e4m3fn, 8},
      {kDLInt, 8},     {kDLInt, 32},   {kDLInt, 64},   {kDLFloat, 64},
      {kDLInt, 16},    {kDLUInt, 8},   {kDLBool, 8}};
  const std::pair<int, int> key(type.code, type.bits);
  return DType(std::find(std::begin(kCodesAndBits), std::end(kCodesAndBits), key) - kCodesAndBits);
}

OptionalTensor view_of(py::handle object, const char* name) {
  if (object.is_none()) return std::nullopt;
  if (!PyCapsule_IsValid(object.ptr(), "dltensor")) {
    fail<TypeError>(name, " must be a tensor of the same framework as the first argument, but is ",
                    Py_TYPE(object.ptr())->tp_name);
  }
  const DLTensor& tensor = py::cast<py::capsule>(object).get_pointer<DLManagedTensor>()->dl_tensor;
  const Device device = tensor.device.device_type == kDLCPU ? Device{Device::kCpu, 0}
                        : tensor.device.device_type == kDLCUDA
                            ? Device{Device::kCuda, tensor.device.device_id}
                            : Device{Device::kOther, 0};
  return Tensor{name, Shape(tensor.shape, tensor.ndim), dtype_of(tensor.dtype), device,
                static_cast<char*>(tensor.data) + tensor.byte_offset};
}

template <class Option>
constexpr const char* kDescription = std::is_same_v<Option, bool>      ? "a bool"
                                     : std::is_same_v<Option, int64_t> ? "an int of 64 bits"
                                     : std::is_same_v<Option, float>   ? "a number"
                                                                       : "a string";

class Framework final : public Workspace {
 public:
  Framework(py::handle allocate, uintptr_t stream) : allocate_(allocate), stream_(stream) {}

  void* new_output(const Shape& shape, DType dtype) {
    py::gil_scoped_acquire python;
    const std::vector<int64_t> sizes(shape.begin(), shape.end());
    return reinterpret_cast<void*>(allocate_(sizes, name_of(dtype)).cast<uintptr_t>());
  }
  void* allocate(size_t bytes) override { return new_output({int64_t(bytes)}, DType::kUInt8); }
  CUstream_st* stream() const { return reinterpret_cast<CUstream_st*>(stream_); }

 private:
  py::handle allocate_;
  uintptr_t stream_;
};

// Returns how many of the allocations, from the first, are outputs.
template <class Op>
size_t call(const py::function& allocate, uintptr_t stream, const py::args& arguments) {
  Op op{};
  for_each_argument(op, [&](auto& argument, size_t position) {
    using Argument = std::decay_t<decltype(argument)>;
    const py::object given = arguments[position];
    if constexpr (kIsTensor<Argument>) {
      assign(argument, Op::kInputs[position], view_of(given, Op::kInputs[position]));
    } else {
      try {
        argument = given.cast<Argument>();
      } catch (const py::cast_error&) {
        fail<TypeError>(Op::kOptions[position - Op::kInputs.size()], " must be ",
                        kDescription<Argument>, ", but is ", Py_TYPE(given.ptr())->tp_name, " ",
                        std::string(py::repr(given)));
      }
    }
  });
  Framework framework(allocate, stream);
  py::gil_scoped_release no_python;
  execute(op, framework);
  return std::tuple_size_v<decltype(op.output_dtypes())>;
}

template <class... Ops>
void define_all(py::module_& module, std::tuple<Ops...>*) {
  (module.def(Ops::kName, call<Ops>), ...);
}

}  // namespace
}  // namespace moe

PYBIND11_MODULE(_dlpack_ops, module) {
  // A ValueError is a std::invalid_argument, which pybind11 already translates.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const moe::TypeError& error) {
      py::set_error(PyExc_TypeError, error.what());
    }
  });
  moe::define_all(module, static_cast<moe::ops::All*>(nullptr));
  module.def("cpu_path", moe::cpu::path_name);
#ifdef MOE_WITH_CUDA
  module.def("cuda_path", moe::cuda::path_name);
#endif
}
