// What the ops in module.cc need from a tensor library, and how such a library calls them.
#pragma once

#include <pybind11/pybind11.h>

#include "core/tasks.h"
#include "cuda/backend.h"

namespace moe {

namespace py = pybind11;

// Serves one call, and owns what that call allocates.
class Framework : public Workspace {
 public:
  // Nothing unless `object` is this library's tensor. Unless `in_place`, a strided one is copied.
  virtual OptionalTensor view(py::handle object, bool in_place) = 0;
  // Called between the last view and the first allocation. False leaves the op unrun.
  virtual bool begin() { return true; }

  // These two and allocate() are called without the GIL.
  virtual void* new_output(const Shape& shape, DType dtype) = 0;
  virtual CUstream_st* stream() const = 0;

 protected:
  ~Framework() = default;
};

// An op, which Python holds as a capsule.
struct Entry {
  void (*run)(Framework& framework, const py::tuple& arguments);

  static const Entry& of(const py::capsule& capsule) { return *capsule.get_pointer<Entry>(); }
};

// As a pybind11 translator. A ValueError is a std::invalid_argument, which needs none.
inline void translate_type_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    py::set_error(PyExc_TypeError, error.what());
  }
}

}  // namespace moe
