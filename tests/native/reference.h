// Every task in scalar code, for valid input. It serves where Python cannot run.
#pragma once

#include "core/tasks.h"

namespace moe::reference {

void run(const RouteTask& task);
void run(const DispatchTask& task);
void run(const FfnTask& task);
void run(const ReduceTask& task);
void run(const ExpertsTask& task);
void run(const AlignTask& task);

}  // namespace moe::reference
