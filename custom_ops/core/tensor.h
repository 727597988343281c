// Tensors as the core sees them: views that own nothing.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ostream>

#include "core/errors.h"

namespace moe {

enum class DType {
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat8,
  kInt8,
  kInt32,
  kInt64,
  // Of the rest, ops take only uint8. They are listed so that an error can quote them.
  kFloat64,
  kInt16,
  kUInt8,
  kBool,
  kOther,
};

struct DTypeInfo {
  const char* name;
  int bytes;
};

inline constexpr DTypeInfo kDTypes[] = {
    {"bfloat16", 2}, {"float16", 2}, {"float32", 4}, {"float8_e4m3fn", 1},
    {"int8", 1},     {"int32", 4},   {"int64", 8},   {"float64", 8},
    {"int16", 2},    {"uint8", 1},   {"bool", 1},    {"an unsupported dtype", 0},
};

constexpr const char* name_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }
constexpr int size_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].bytes; }
inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

// A size that a static graph learns only when it runs.
inline constexpr int64_t kUnknown = -1;

constexpr int64_t product(int64_t a, int64_t b) {
  return a == kUnknown || b == kUnknown ? kUnknown : a * b;
}

class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(sizes.begin(), sizes.size()) {}
  Shape(const int64_t* sizes, size_t rank) : rank_(static_cast<int>(rank)) {
    require(rank <= sizes_.size(), "a tensor has ", rank, " axes, but no op takes more than 3");
    std::copy_n(sizes, rank, sizes_.begin());
  }

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return sizes_[axis]; }
  int64_t back() const { return sizes_[rank_ - 1]; }
  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return sizes_.data() + rank_; }

  // The product of all sizes but the last: T for both [T,H] and [B,S,H].
  int64_t rows() const {
    int64_t rows = 1;
    for (int axis = 0; axis + 1 < rank_; ++axis) rows = product(rows, sizes_[axis]);
    return rows;
  }

 private:
  std::array<int64_t, 9> sizes_{};
  int rank_ = 0;
};

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) out << (axis ? ", " : "") << shape[axis];
  return out << ']';
}

struct Device {
  enum Kind { kCpu, kCuda, kOther } kind = kCpu;
  int index = 0;

  bool operator==(const Device& other) const { return kind == other.kind && index == other.index; }
};

inline std::ostream& operator<<(std::ostream& out, const Device& device) {
  if (device.kind == Device::kCuda) return out << "gpu:" << device.index;
  return out << (device.kind == Device::kCpu ? "the CPU" : "an unsupported device");
}

template <size_t N>
using Names = std::array<const char*, N>;

enum class Order {
  kContiguous,
  kTransposed,  // contiguous once the last two axes are swapped
  kOther,
};

// `strides` count elements. Frameworks give an axis of size 1, and an empty tensor, any strides.
inline Order order_of(const Shape& shape, const int64_t* strides) {
  const int rank = shape.rank();
  const auto is_dense = [&](bool swapped) {
    int64_t step = 1;
    for (int i = rank - 1; i >= 0; --i) {
      const int axis = swapped && i >= rank - 2 ? 2 * rank - 3 - i : i;
      if (shape[axis] != 1 && strides[axis] != step) return false;
      step *= shape[axis];
    }
    return true;
  };
  if (std::count(shape.begin(), shape.end(), 0) || is_dense(false)) return Order::kContiguous;
  return rank >= 2 && is_dense(true) ? Order::kTransposed : Order::kOther;
}

// Shape inference fills only `name` and `shape`, dtype inference only `name` and `dtype`.
struct Tensor {
  const char* name = "";
  Shape shape;
  DType dtype = DType::kOther;
  Device device;
  void* data = nullptr;
  Order order = Order::kContiguous;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// An argument that is too large to copy on each call. A binding makes all others contiguous, but
// passes these on as they lie, with their `order`.
struct Matrices : Tensor {
  using Tensor::operator=;
};

using OptionalTensor = std::optional<Tensor>;
using OptionalMatrices = std::optional<Matrices>;

template <class T = void>
const T* data_or_null(const OptionalTensor& tensor) {
  return tensor ? tensor->as<const T>() : nullptr;
}

}  // namespace moe
