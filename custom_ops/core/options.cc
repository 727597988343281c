#include "core/options.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/errors.h"

namespace moe {

Options::Options(std::string_view text) {
  while (!text.empty()) {
    const std::string_view pair = text.substr(0, text.find(' '));
    const size_t equals = pair.find('=');
    require(equals != pair.npos && count_ < kMostPairs, "options must be at most ", kMostPairs,
            " pairs of key=value, but holds '", pair, "'");
    pairs_[count_++] = {pair.substr(0, equals), pair.substr(equals + 1), false};
    text.remove_prefix(std::min(pair.size() + 1, text.size()));
  }
}

std::optional<std::string_view> Options::take(std::string_view key) {
  for (int i = 0; i < count_; ++i) {
    if (pairs_[i].key != key) continue;
    pairs_[i].taken = true;
    return pairs_[i].value;
  }
  return std::nullopt;
}

float Options::take_positive(std::string_view key, float fallback) {
  const auto text = take(key);
  if (!text) return fallback;
  float value = 0;
  const char* end = text->data() + text->size();
  require(std::from_chars(text->data(), end, value).ptr == end && value > 0 && std::isfinite(value),
          key, " must be a positive float32 number, but is ", *text);
  return value;
}

void Options::expect_all_taken() const {
  for (int i = 0; i < count_; ++i) {
    require(pairs_[i].taken, "the option '", pairs_[i].key,
            "' does not apply here in this release of fastdeploy_moe");
  }
}

}  // namespace moe
