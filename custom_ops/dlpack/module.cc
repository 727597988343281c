// The ops of core/ops.h for any Framework, and a Framework for any library that speaks DLPack.
#include <ATen/dlpack.h>
#include <pybind11/stl.h>

#include <vector>

#include "dlpack/framework.h"
#include "execute.h"

namespace moe {
namespace {

using Sizes = std::vector<int64_t>;

// Python's name for an argument's type.
template <class Argument>
constexpr const char* kTypeName = std::is_base_of_v<Tensor, Argument> ? "Tensor"
                                  : kIsTensor<Argument>               ? "Tensor?"
                                  : std::is_same_v<Argument, bool>    ? "bool"
                                  : std::is_same_v<Argument, int64_t> ? "int"
                                  : std::is_same_v<Argument, float>   ? "float"
                                                                      : "str";

template <class Option>
constexpr const char* kDescription = std::is_same_v<Option, bool>      ? "a bool"
                                     : std::is_same_v<Option, int64_t> ? "an int of 64 bits"
                                     : std::is_same_v<Option, float>   ? "a number"
                                                                       : "a string";

template <class Op>
constexpr auto kNames = ops::join(Op::kInputs, Op::kOptions);

template <class Op, class View>
Op parse(const py::tuple& arguments, View view) {
  Op op{};
  for_each_argument(op, [&](auto& argument, size_t position) {
    using Argument = std::decay_t<decltype(argument)>;
    const py::object given = arguments[position];
    const char* name = kNames<Op>[position];
    const char* type = Py_TYPE(given.ptr())->tp_name;
    if constexpr (kIsTensor<Argument>) {
      if (given.is_none()) return assign(argument, name, std::nullopt);
      const OptionalTensor tensor = view(given, kIsReadInPlace<Argument>);
      require<TypeError>(tensor.has_value(), name,
                         " must be a tensor of the same framework as the first argument, but is ",
                         type);
      assign(argument, name, tensor);
    } else {
      try {
        argument = given.cast<Argument>();
      } catch (const py::cast_error&) {
        fail<TypeError>(name, " must be ", kDescription<Argument>, ", but is ", type, " ",
                        std::string(py::repr(given)));
      }
    }
  });
  return op;
}

template <class Op>
void run(Framework& framework, const py::tuple& arguments) {
  Op op = parse<Op>(arguments, [&](py::handle object, bool in_place) {
    return framework.view(object, in_place);
  });
  if (!framework.begin()) return;
  py::gil_scoped_release no_python;
  execute(op, framework);
}

// Takes and gives each tensor as (shape, dtype name). A size may be kUnknown.
template <class Op>
py::list infer(const py::tuple& arguments) {
  const Op op = parse<Op>(arguments, [](py::handle object, bool) {
    const auto [sizes, dtype_name] = object.cast<std::pair<Sizes, std::string>>();
    int dtype = 0;
    while (DType(dtype) != DType::kOther && dtype_name != name_of(DType(dtype))) ++dtype;
    return Tensor{"", Shape(sizes.data(), sizes.size()), DType(dtype), {}};
  });
  const auto shapes = op.output_shapes();
  const auto dtypes = op.output_dtypes();
  py::list outputs;
  for (size_t i = 0; i < shapes.size(); ++i) {
    outputs.append(py::make_tuple(Sizes(shapes[i].begin(), shapes[i].end()), name_of(dtypes[i])));
  }
  return outputs;
}

// The op's entry, its inference, and its arguments as "type name".
template <class Op>
py::tuple describe() {
  static constexpr Entry kEntry{run<Op>};
  py::list declarations;
  Op op{};
  for_each_argument(op, [&](auto& argument, size_t position) {
    const std::string type = kTypeName<std::decay_t<decltype(argument)>>;
    declarations.append(type + " " + kNames<Op>[position]);
  });
  return py::make_tuple(py::capsule(&kEntry), py::cpp_function(infer<Op>), declarations);
}

template <class... Ops>
py::dict describe_all(std::tuple<Ops...>*) {
  return py::dict((py::arg(Ops::kName) = describe<Ops>())...);
}

DType dtype_of(DLDataType type) {
  // In the order of DType.
  constexpr std::pair<int, int> kCodesAndBits[] = {
      {kDLBfloat, 16}, {kDLFloat, 16}, {kDLFloat, 32}, {kDLFloat8_e4m3fn, 8},
      {kDLInt, 8},     {kDLInt, 32},   {kDLInt, 64},   {kDLFloat, 64},
      {kDLInt, 16},    {kDLUInt, 8},   {kDLBool, 8}};
  const std::pair<int, int> key(type.code, type.bits);
  return DType(std::find(std::begin(kCodesAndBits), std::end(kCodesAndBits), key) - kCodesAndBits);
}

// export_tensor(object, in_place) gives a DLPack capsule or None, and allocate(shape, dtype name)
// the address of a new tensor.
class DLPackFramework final : public Framework {
 public:
  DLPackFramework(py::handle export_tensor, py::handle allocate, uintptr_t stream)
      : export_(export_tensor), allocate_(allocate), stream_(stream) {}

  OptionalTensor view(py::handle object, bool in_place) override {
    const py::object capsule = capsules_.emplace_back(export_(object, in_place));
    if (capsule.is_none()) return std::nullopt;
    const DLTensor& tensor = py::capsule(capsule).get_pointer<DLManagedTensor>()->dl_tensor;
    const Device device = tensor.device.device_type == kDLCPU ? Device{Device::kCpu, 0}
                          : tensor.device.device_type == kDLCUDA
                              ? Device{Device::kCuda, tensor.device.device_id}
                              : Device{Device::kOther, 0};
    const Shape shape(tensor.shape, tensor.ndim);
    return Tensor{
        "",
        shape,
        dtype_of(tensor.dtype),
        device,
        static_cast<char*>(tensor.data) + tensor.byte_offset,
        in_place && tensor.strides ? order_of(shape, tensor.strides) : Order::kContiguous};
  }

  void* new_output(const Shape& shape, DType dtype) override {
    py::gil_scoped_acquire python;
    const Sizes sizes(shape.begin(), shape.end());
    ++outputs_;
    return reinterpret_cast<void*>(allocate_(sizes, name_of(dtype)).cast<uintptr_t>());
  }

  void* allocate(size_t bytes) override {
    void* scratch = new_output({int64_t(bytes)}, DType::kUInt8);
    --outputs_;
    return scratch;
  }

  CUstream_st* stream() const override { return reinterpret_cast<CUstream_st*>(stream_); }
  size_t outputs() const { return outputs_; }

 private:
  py::handle export_, allocate_;
  uintptr_t stream_;
  std::vector<py::object> capsules_;
  size_t outputs_ = 0;
};

// Returns how many of the allocations, from the first, are outputs.
size_t run_on_dlpack(const py::capsule& entry, const py::tuple& arguments, py::handle export_tensor,
                     py::handle allocate, uintptr_t stream) {
  DLPackFramework framework(export_tensor, allocate, stream);
  Entry::of(entry).run(framework, arguments);
  return framework.outputs();
}

}  // namespace
}  // namespace moe

PYBIND11_MODULE(_dlpack_ops, module) {
  pybind11::register_local_exception_translator(moe::translate_type_error);
  module.attr("OPS") = moe::describe_all(static_cast<moe::ops::All*>(nullptr));
  module.def("run", moe::run_on_dlpack);
  module.def("last_choice", [] { return moe::last_op.choice(); });
  module.def("last_op_time", [] { return moe::last_op.time; });
  module.def("cpu_path", moe::cpu::path_name);
#ifdef MOE_WITH_CUDA
  module.def("cuda_path", moe::cuda::path_name);
#endif
}
