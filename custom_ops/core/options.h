// An op's `options` argument: "key=value" pairs with spaces between them. Exported graphs fix an
// op's arguments, so whatever formats and activations come to need goes in here.
#pragma once

#include <optional>
#include <string_view>

namespace moe {

class Options {
 public:
  explicit Options(std::string_view text);

  std::optional<std::string_view> take(std::string_view key);
  float take_positive(std::string_view key, float fallback);

  // An option that nothing took comes from a later release, and ignoring it could be wrong.
  void expect_all_taken() const;

 private:
  static constexpr int kMostPairs = 16;

  struct Pair {
    std::string_view key, value;
    bool taken;
  };

  Pair pairs_[kMostPairs];
  int count_ = 0;
};

}  // namespace moe
