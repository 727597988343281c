#include <cstring>

#include "cpu/backend.h"
#include "cpu/choice.h"
#include "cpu/expert_order.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace moe::cpu {

void run(const DispatchTask& task, Workspace& workspace) {
  const Kernels& kernels = choose_kernels();
  const RouteTask& route = task.route;
  run(route, workspace);

  const Choices choices{route.tokens, route.top_k, route.experts, route.experts, route.ids};
  const ExpertOrder order(choices, "topk_idx");
  for (int e = 0; e < route.experts; ++e) task.prefix_sums[e] = order.start(e + 1);
  order.for_each_slot([&](int64_t token, int choice, int expert, int32_t row) {
    task.row_of_slot[choice * route.tokens + token] = row;
    task.expert_of_row[row] = expert;
  });

  // By token, so that each is read from memory once.
  const int64_t row_bytes = task.hidden * size_of(task.permuted_dtype);
  prefer_huge_pages(task.permuted, choices.slots() * row_bytes);
  for_each_range(route.tokens, 2.0 * route.top_k * row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for (int choice = 0; choice < route.top_k; ++choice) {
        const int64_t row = task.row_of_slot[choice * route.tokens + token];
        if (task.in_scale) {
          kernels.quantize(task, token, task.expert_of_row[row], row);
        } else {
          std::memcpy(element(task.permuted, task.dtype, row * task.hidden),
                      element(task.input, task.dtype, token * task.hidden), row_bytes);
        }
      }
    }
  });
}

}  // namespace moe::cpu
