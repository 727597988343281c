// Direct access from Python to the functions that ops.cc registers, where Paddle's own entry for
// custom ops falls short. It is a library of its own so that the op library needs no Python.
#include <string>
#include <utility>
#include <vector>

#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/utils/pybind.h"

namespace {

using Helper = paddle::OpMetaInfoHelper;

enum class OptionType { kBool, kInteger, kFloat, kText };

OptionType parse_option_type(const std::string& type) {
  return type == "bool"      ? OptionType::kBool
         : type == "int64_t" ? OptionType::kInteger
         : type == "float"   ? OptionType::kFloat
                             : OptionType::kText;
}

// Empty unless the value has exactly the type.
paddle::any option_from(OptionType type, py::handle value) {
  PyObject* object = value.ptr();
  if (type == OptionType::kBool && PyBool_Check(object)) return object == Py_True;
  if (type == OptionType::kInteger && PyLong_CheckExact(object)) return value.cast<int64_t>();
  if (type == OptionType::kFloat && PyFloat_Check(object)) return value.cast<float>();
  if (type == OptionType::kText && PyUnicode_Check(object)) return value.cast<std::string>();
  return {};
}

// False unless the value is None or a contiguous tensor. An empty one may have any strides.
bool add_input(paddle::CustomOpKernelContext& context, py::handle value) {
  if (value.is_none()) {
    context.EmplaceBackInput(paddle::Tensor());
    return true;
  }
  if (!paddle::pybind::PyCheckTensor(value.ptr())) return false;
  const paddle::Tensor& tensor = paddle::pybind::CastPyArg2Tensor(value.ptr(), 0);
  context.EmplaceBackInput(tensor);
  return tensor.is_dense_tensor() && (tensor.is_contiguous() || tensor.numel() == 0);
}

bool wants_gradient(py::handle input) {
  static const py::handle stop_gradient = PyUnicode_InternFromString("stop_gradient");
  return !input.is_none() && input.attr(stop_gradient).ptr() == Py_False;
}

class RegisteredOp {
 public:
  explicit RegisteredOp(const std::string& name)
      : info_(paddle::OpMetaInfoMap::Instance().GetMap().at(name).front()) {
    for (const std::string& option : options()) {
      option_types_.push_back(parse_option_type(option.substr(option.rfind(' ') + 1)));
    }
  }

  const std::vector<std::string>& inputs() const { return Helper::GetInputs(info_); }
  const std::vector<std::string>& options() const { return Helper::GetAttrs(info_); }

  // Paddle's eager entry copies its whole table of custom ops on every call, which costs more than
  // a small op and grows with every library in the process. Two kinds of call are left to it: one
  // that is unusual or fails gives None, and one that autograd must record gives no outputs.
  py::object try_run(const py::tuple& arguments, bool records_gradients) const {
    try {
      return run(arguments, records_gradients);
    } catch (const std::exception&) {
      return py::none();  // Ops change nothing, so Paddle's entry can repeat and report this one.
    }
  }

  // Paddle's static entry aborts the process if inference throws, so bad input must stop here.
  void check(const std::vector<std::vector<int64_t>>& shapes, const std::vector<int>& dtype_codes,
             const py::list& option_values) const {
    std::vector<paddle::DataType> dtypes;
    for (int code : dtype_codes) dtypes.push_back(static_cast<paddle::DataType>(code));
    std::vector<paddle::any> attributes;
    for (OptionType type : option_types_) {
      attributes.push_back(option_from(type, option_values[attributes.size()]));
    }
    try {
      Helper::GetInferShapeFn(info_)(shapes, {}, attributes);
      Helper::GetInferDtypeFn(info_)(dtypes, {}, attributes);
    } catch (const common::enforce::EnforceNotMet& error) {
      if (error.code() == common::ErrorCode::INVALID_TYPE) throw py::type_error(error.what());
      throw py::value_error(error.what());
    }
  }

 private:
  py::object run(const py::tuple& arguments, bool records_gradients) const {
    paddle::CustomOpKernelContext context;
    const size_t input_count = inputs().size();
    context.AllMutableInput()->reserve(input_count);
    size_t position = 0;
    while (position < input_count) {
      if (!add_input(context, arguments[position++])) return py::none();
    }
    for (OptionType type : option_types_) {
      paddle::any option = option_from(type, arguments[position++]);
      if (option.empty()) return py::none();
      context.EmplaceBackAttr(std::move(option));
    }
    // Paddle 3.0's entry refuses empty outputs, and no tokens have no gradient to lose.
    if (records_gradients && context.InputAt(0).numel() != 0) {
      for (size_t i = 0; i < input_count; ++i) {
        if (wants_gradient(arguments[i])) return py::list();
      }
    }

    const size_t output_count = Helper::GetOutputs(info_).size();
    std::vector<paddle::Tensor>& outputs = *context.AllMutableOutput();
    outputs.reserve(output_count);
    while (outputs.size() < output_count) {
      context.EmplaceBackOutput(paddle::Tensor(std::make_shared<phi::DenseTensor>()));
    }
    {
      py::gil_scoped_release no_python;
      Helper::GetKernelFn(info_)(&context);
    }
    py::list results(output_count);
    for (size_t i = 0; i < output_count; ++i) {
      results[i] = py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(outputs[i]));
    }
    return results;
  }

  const paddle::OpMetaInfo& info_;
  std::vector<OptionType> option_types_;
};

}  // namespace

PYBIND11_MODULE(_paddle_ops, module) {
  py::class_<RegisteredOp>(module, "RegisteredOp", py::module_local())
      .def(py::init<std::string>())
      .def("inputs", &RegisteredOp::inputs)
      .def("options", &RegisteredOp::options)
      .def("try_run", &RegisteredOp::try_run)
      .def("check", &RegisteredOp::check);
}
