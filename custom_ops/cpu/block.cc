#include "core/block_steps.h"
#include "cpu/backend.h"

namespace moe::cpu {

void run(const BlockTask& task, Workspace& workspace) {
  run_in_steps(task, workspace, [&](const auto& step) { run(step, workspace); });
}

}  // namespace moe::cpu
