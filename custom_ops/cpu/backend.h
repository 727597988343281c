// The CPU back end.
#pragma once

#include "core/tasks.h"

namespace moe::cpu {

// The router's float32 product. Only the CPU has this task: on a GPU the framework does it well.
struct RouterTask {
  int64_t tokens;
  DType dtype;
  const void* input;  // [T,H]
  Projection gate;    // float32, H -> E
  float* logits;      // out [T,E]
};

void run(const RouterTask& task, Workspace& workspace);
void run(const RouteTask& task, Workspace& workspace);
void run(const DispatchTask& task, Workspace& workspace);
void run(const FfnTask& task, Workspace& workspace);
void run(const ReduceTask& task, Workspace& workspace);
void run(const ExpertsTask& task, Workspace& workspace);
void run(const AlignTask& task, Workspace& workspace);

// The instruction set that the next call will use.
const char* path_name();

}  // namespace moe::cpu
