#include "cpu/expert_order.h"

namespace moe::cpu {
namespace {

[[noreturn]] void refuse(const Choices& choices, const char* name, int64_t id) {
  require(id < choices.all_experts, name, " must be below the ", choices.all_experts,
          " experts, but holds ", id);
  fail("expert_map must be below the ", choices.local_experts, " local experts, but holds ",
       choices.expert_map[id]);
}

}  // namespace

ExpertOrder::ExpertOrder(const Choices& choices, const char* name, int alignment)
    : choices_(choices), starts_(choices.local_experts + 1) {
  for (int64_t slot = 0, slots = choices.slots(); slot < slots; ++slot) {
    const int expert = choices.expert_of(slot);
    if (expert == Choices::kInvalid) refuse(choices, name, choices.ids[slot]);
    if (expert >= 0) ++starts_[expert + 1];
  }
  for (int expert = 0; expert < choices.local_experts; ++expert) {
    starts_[expert + 1] = starts_[expert] + round_up(int64_t{starts_[expert + 1]}, alignment);
  }
}

}  // namespace moe::cpu
