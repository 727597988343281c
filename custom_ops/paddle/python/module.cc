// Direct access from Python to the functions that ops.cc registers, where Paddle's own entry for
// custom ops falls short. It is a library of its own so that the op library needs no Python.
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "core/errors.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/profiler/event_tracing.h"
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
  if (type == OptionType::kInteger && PyLong_CheckExact(object)) {
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow ? paddle::any() : integer;
  }
  if (type == OptionType::kFloat && PyFloat_Check(object)) return value.cast<float>();
  if (type == OptionType::kText && PyUnicode_Check(object)) return value.cast<std::string>();
  return {};
}

// False unless the value is None or a dense tensor.
bool add_input(paddle::CustomOpKernelContext& context, py::handle value) {
  if (value.is_none()) {
    context.EmplaceBackInput(paddle::Tensor());
    return true;
  }
  if (!paddle::pybind::PyCheckTensor(value.ptr())) return false;
  const paddle::Tensor& tensor = paddle::pybind::CastPyArg2Tensor(value.ptr(), 0);
  context.EmplaceBackInput(tensor);
  return tensor.is_dense_tensor();
}

bool wants_gradient(py::handle input) {
  static const py::handle stop_gradient = PyUnicode_InternFromString("stop_gradient");
  return !input.is_none() && input.attr(stop_gradient).ptr() == Py_False;
}

class RegisteredOp {
 public:
  explicit RegisteredOp(const std::string& name)
      : name_(name), info_(paddle::OpMetaInfoMap::Instance().GetMap().at(name).front()) {
    for (const std::string& option : options()) {
      option_types_.push_back(parse_option_type(option.substr(option.rfind(' ') + 1)));
    }
  }

  const std::vector<std::string>& inputs() const { return Helper::GetInputs(info_); }
  const std::vector<std::string>& options() const { return Helper::GetAttrs(info_); }

  // Paddle's eager entry copies strided weights, and its whole table of custom ops, on every call.
  // This one gives None, with the op unrun, if an argument lacks its exact type. Where autograd
  // must know of the call, it gives record(outputs, inputs that want a gradient).
  py::object try_run(const py::tuple& arguments, py::handle record) const {
    paddle::CustomOpKernelContext context;
    if (!add_arguments(context, arguments)) return py::none();
    const py::list outputs = run(context);
    // Paddle 3.0's autograd refuses empty outputs, and no tokens have no gradient to lose.
    if (record.is_none() || context.InputAt(0).numel() == 0) return outputs;
    py::list sources;
    for (size_t i = 0; i < inputs().size(); ++i) {
      if (wants_gradient(arguments[i])) sources.append(arguments[i]);
    }
    if (sources.empty()) return outputs;
    return record(outputs, sources);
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
  bool add_arguments(paddle::CustomOpKernelContext& context, const py::tuple& arguments) const {
    context.AllMutableInput()->reserve(inputs().size());
    size_t position = 0;
    while (position < inputs().size()) {
      if (!add_input(context, arguments[position++])) return false;
    }
    for (OptionType type : option_types_) {
      paddle::any option = option_from(type, arguments[position++]);
      if (option.empty()) return false;
      context.EmplaceBackAttr(std::move(option));
    }
    context.EmplaceBackAttr({});  // the mark of an eager call: see kernel() in adapter.h
    return true;
  }

  py::list run(paddle::CustomOpKernelContext& context) const {
    const size_t output_count = Helper::GetOutputs(info_).size();
    std::vector<paddle::Tensor>& outputs = *context.AllMutableOutput();
    outputs.reserve(output_count);
    while (outputs.size() < output_count) {
      context.EmplaceBackOutput(paddle::Tensor(std::make_shared<phi::DenseTensor>()));
    }
    {
      py::gil_scoped_release no_python;
      const phi::RecordEvent in_profile(name_.c_str(), phi::TracerEventType::Operator, 1);
      Helper::GetKernelFn(info_)(&context);
    }
    py::list results(output_count);
    for (size_t i = 0; i < output_count; ++i) {
      results[i] = py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(outputs[i]));
    }
    return results;
  }

  const std::string name_;
  const paddle::OpMetaInfo& info_;
  std::vector<OptionType> option_types_;
};

// pybind11 translates the rest, such as the core's ValueError, which is a std::invalid_argument.
void translate_errors(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const moe::TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const std::exception& error) {
    // By its text, since the header with Paddle's BadAlloc does not compile in 3.0.
    if (!std::strstr(error.what(), "ResourceExhausted")) throw;
    PyErr_SetString(PyExc_MemoryError, error.what());
  }
}

}  // namespace

PYBIND11_MODULE(_paddle_ops, module) {
  py::register_local_exception_translator(translate_errors);
  py::class_<RegisteredOp>(module, "RegisteredOp", py::module_local())
      .def(py::init<std::string>())
      .def("inputs", &RegisteredOp::inputs)
      .def("options", &RegisteredOp::options)
      .def("try_run", &RegisteredOp::try_run)
      .def("check", &RegisteredOp::check);
}
