// A stable counting sort of slots by expert.
#pragma once

#include <vector>

#include "core/tasks.h"

namespace moe::cpu {

class ExpertOrder {
 public:
  // Each expert's rows start at a multiple of `alignment`. A bad id throws, as argument `name`.
  ExpertOrder(const Choices& choices, const char* name, int alignment = 1);

  // Where an expert's rows start. One past the last expert gives the number of rows.
  int64_t start(int expert) const { return starts_[expert]; }

  // Calls place(token, choice, expert, row) for each slot that is not skipped, in the slots' order.
  template <class Place>
  void for_each_slot(Place place) const {
    const Choices choices = choices_;  // a copy, which the callback's stores cannot alias
    std::vector<int32_t> next = starts_;
    for (int64_t token = 0; token < choices.tokens; ++token) {
      for (int choice = 0; choice < choices.top_k; ++choice) {
        const int expert = choices.expert_of(token * choices.top_k + choice);
        if (expert >= 0) place(token, choice, expert, next[expert]++);
      }
    }
  }

 private:
  Choices choices_;
  std::vector<int32_t> starts_;
};

}  // namespace moe::cpu
