#include "cpu/backend.h"
#include "cpu/choice.h"
#include "cpu/threads.h"

namespace moe::cpu {

void run(const RouteTask& task, Workspace&) {
  const Kernels& kernels = choose_kernels();
  // Each choice is a pass over the scores, and then a search across a vector's lanes.
  const double bytes_each = (task.top_k + 4.0) * (task.experts + 256);
  for_each_range(task.tokens, bytes_each,
                 [&](int64_t begin, int64_t end) { kernels.route(task, begin, end); });
}

}  // namespace moe::cpu
