// Stands in for a framework. Each tensor is an allocation of its exact size, for the sanitizers.
#pragma once

#include <memory>
#include <new>
#include <random>
#include <vector>

#include "core/tasks.h"
#include "numbers.h"

namespace moe {

inline int64_t count_of(const Shape& shape) { return shape.rows() * shape.back(); }

class Arena : public Workspace {
 public:
  std::vector<Tensor> outputs;

  // All bits start as ones, which shows as NaN or -1 wherever an op leaves them.
  void* allocate(size_t bytes) override {
    void* data = ::operator new(bytes, kAlignment);
    blocks_.emplace_back(data, [](void* block) { ::operator delete(block, kAlignment); });
    return std::memset(data, 0xff, bytes);
  }

  // It starts one element into its allocation, and so is aligned to nothing larger.
  Tensor tensor(const Shape& shape, DType dtype) {
    char* data = static_cast<char*>(allocate((count_of(shape) + 1) * size_of(dtype)));
    return {"", shape, dtype, {}, data + size_of(dtype)};
  }

  void* new_output(const Shape& shape, DType dtype) {
    return outputs.emplace_back(tensor(shape, dtype)).data;
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
};

// Seeded sizes and tensors.
class Draw : public Arena {
 public:
  explicit Draw(unsigned seed) : random_(seed) {}

  int between(int low, int high) { return low + random_() % (high - low + 1); }
  bool coin() { return between(0, 1); }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[between(0, values.size() - 1)];
  }

  DType float_dtype() {
    return one_of({DType::kBFloat16, DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  }

  Tensor floats(const Shape& shape, DType dtype, float low, float high) {
    const Tensor result = tensor(shape, dtype);
    for (int64_t i = 0; i < count_of(shape); ++i) {
      numbers::store(result.data, dtype, i, low + (high - low) * (random_() * 0x1p-32f));
    }
    return result;
  }

  OptionalTensor maybe_floats(const Shape& shape, DType dtype, float low, float high) {
    return coin() ? OptionalTensor(floats(shape, dtype, low, high)) : std::nullopt;
  }

  Tensor indices(const Shape& shape, int low, int high, DType dtype) {
    const Tensor result = tensor(shape, dtype);
    for (int64_t i = 0; i < count_of(shape); ++i) Indices(result).set(i, between(low, high));
    return result;
  }

  Tensor indices(const Shape& shape, int low, int high) {
    return indices(shape, low, high, one_of({DType::kInt32, DType::kInt64}));
  }

  // Any codes, but for FP8's two NaNs.
  Tensor codes(const Shape& shape, DType dtype) {
    const Tensor result = tensor(shape, dtype);
    for (int64_t i = 0; i < count_of(shape); ++i) {
      const uint8_t code = random_();
      result.as<uint8_t>()[i] = dtype == DType::kFloat8 && (code & 127) == 127 ? 0 : code;
    }
    return result;
  }

 private:
  std::mt19937 random_;
};

}  // namespace moe
