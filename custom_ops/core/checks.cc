#include "core/checks.h"

namespace moe {

bool agree(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](int64_t x, int64_t y) { return agree(x, y); });
}

void expect_shape(const Tensor& tensor, const char* layout, const Shape& expected) {
  const Shape& shape = tensor.shape;
  if (agree(shape, expected)) return;
  const bool transposed = shape.rank() == 3 && agree({shape[0], shape[2], shape[1]}, expected);
  fail(tensor.name, " must have shape ", layout, " = ", expected, ", but has ", shape,
       transposed ? ": its last two axes look transposed" : "");
}

void expect_rank(const Tensor& tensor, const char* layout, int rank) {
  require(tensor.shape.rank() == rank, tensor.name, " must have shape ", layout, ", but has ",
          tensor.shape);
}

void expect_token_rows(const Tensor& tensor, const char* last_axis) {
  const Shape& shape = tensor.shape;
  require((shape.rank() == 2 || shape.rank() == 3) && shape.back() != 0, tensor.name,
          " must have shape [T, ", last_axis, "] or [B, S, ", last_axis, "] with ", last_axis,
          " >= 1, but has ", shape);
}

void expect_token_rows(const Tensor& tensor, const char* last_axis, int64_t tokens, int64_t width) {
  expect_token_rows(tensor, last_axis);
  require(agree(tensor.shape.rows(), tokens) && agree(tensor.shape.back(), width), tensor.name,
          " must have shape [T, ", last_axis,
          "] = ", Shape{tokens, either_known(width, tensor.shape.back())}, ", but has ",
          tensor.shape);
}

void expect_expert_bias(const OptionalTensor& bias, const char* layout, int64_t experts,
                        int64_t outputs) {
  if (bias && !agree(bias->shape, {experts, 1, outputs})) {
    expect_shape(*bias, layout, {experts, outputs});
  }
}

void expect_expert_count(const char* name, int64_t experts) {
  require(experts == kUnknown || (experts >= 1 && experts <= kMaxExperts), name, " must have 1 to ",
          kMaxExperts, " experts, but has ", experts);
}

void expect_top_k(const char* name, int64_t top_k, int64_t experts) {
  const int64_t most = std::min<int64_t>(either_known(experts, kMaxTopK), kMaxTopK);
  require(top_k >= 1 && top_k <= most, name, " must choose 1 to min(E, ", kMaxTopK, ") = ", most,
          " experts a token, but chooses ", top_k);
}

void expect_row_count(const char* name, int64_t rows) {
  require(rows <= kMaxRows, name, " must make fewer than 2^31 rows, but makes ", rows);
}

void expect_dtype(const Tensor& tensor, std::initializer_list<DType> allowed) {
  if (std::find(allowed.begin(), allowed.end(), tensor.dtype) != allowed.end()) return;
  std::ostringstream names;
  for (const DType& dtype : allowed) names << (&dtype == allowed.begin() ? "" : " or ") << dtype;
  fail<TypeError>(tensor.name, " must be ", names.str(), ", but is ", tensor.dtype);
}

void expect_dtype(const OptionalTensor& tensor, std::initializer_list<DType> allowed) {
  if (tensor) expect_dtype(*tensor, allowed);
}

void expect_activation_dtype(const Tensor& tensor) {
  expect_dtype(tensor, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
}

void expect_float32_or_like(const Tensor& tensor, const Tensor& activations) {
  if (activations.dtype == DType::kFloat32) return expect_dtype(tensor, {DType::kFloat32});
  expect_dtype(tensor, {DType::kFloat32, activations.dtype});
}

void expect_index_dtype(const Tensor& tensor) {
  expect_dtype(tensor, {DType::kInt32, DType::kInt64});
}

}  // namespace moe
