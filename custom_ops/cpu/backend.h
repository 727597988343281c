// The CPU back end.
#pragma once

#include <string>

#include "core/tasks.h"

namespace moe::cpu {

void run(const RouterTask& task, Workspace& workspace);
void run(const RouteTask& task, Workspace& workspace);
void run(const DispatchTask& task, Workspace& workspace);
void run(const FfnTask& task, Workspace& workspace);
void run(const ReduceTask& task, Workspace& workspace);
void run(const ExpertsTask& task, Workspace& workspace);
void run(const BlockTask& task, Workspace& workspace);
void run(const AlignTask& task, Workspace& workspace);

// The instruction set that the next call will use.
const char* path_name();

// Which kernels the calling thread's last op ran, and why. Empty before its first.
std::string last_choice();

}  // namespace moe::cpu
