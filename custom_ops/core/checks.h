// Argument checks that several ops share. An unknown size agrees with any other.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "core/tasks.h"

namespace moe {

constexpr bool agree(int64_t a, int64_t b) { return a == kUnknown || b == kUnknown || a == b; }
constexpr int64_t either_known(int64_t a, int64_t b) { return a == kUnknown ? b : a; }
bool agree(const Shape& a, const Shape& b);

// `layout` spells the shape in letters for the message, as in "[E, H, 2I]".
void expect_shape(const Tensor& tensor, const char* layout, const Shape& expected);
void expect_rank(const Tensor& tensor, const char* layout, int rank);
// [T,X] or [B,S,X] with X >= 1.
void expect_token_rows(const Tensor& tensor, const char* last_axis);
// [T,width] or [B,S,width] with `tokens` rows.
void expect_token_rows(const Tensor& tensor, const char* last_axis, int64_t tokens, int64_t width);
// [E,N] or [E,1,N].
void expect_expert_bias(const OptionalTensor& bias, const char* layout, int64_t experts,
                        int64_t outputs);

void expect_expert_count(const char* name, int64_t experts);
void expect_top_k(const char* name, int64_t top_k, int64_t experts);
void expect_row_count(const char* name, int64_t rows);

void expect_dtype(const Tensor& tensor, std::initializer_list<DType> allowed);
void expect_dtype(const OptionalTensor& tensor, std::initializer_list<DType> allowed);
void expect_activation_dtype(const Tensor& tensor);
void expect_float32_or_like(const Tensor& tensor, const Tensor& activations);
void expect_index_dtype(const Tensor& tensor);

// The i for which name_at(i) is `text`. name_at gives null past the last.
template <class NameAt>
int index_of_name(const char* argument, std::string_view text, NameAt name_at) {
  for (int i = 0; name_at(i); ++i) {
    if (name_at(i) == text) return i;
  }
  std::ostringstream known;
  for (int i = 0; name_at(i); ++i) known << (i ? ", '" : "'") << name_at(i) << "'";
  fail(argument, " must be one of ", known.str(), ", but is '", text, "'");
}

template <class Mode>
Mode parse_mode(const char* argument, std::string_view text,
                std::initializer_list<std::pair<const char*, Mode>> modes) {
  const auto name_at = [&](size_t i) {
    return i < modes.size() ? modes.begin()[i].first : nullptr;
  };
  return modes.begin()[index_of_name(argument, text, name_at)].second;
}

}  // namespace moe
