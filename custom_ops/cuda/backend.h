// The CUDA back end. Calls only enqueue work; this header needs no CUDA toolkit.
#pragma once

#include "core/tasks.h"

struct CUstream_st;

namespace moe::cuda {

struct Queue {
  int device;
  CUstream_st* stream;
};

void run(const RouterTask& task, Workspace& workspace, Queue queue);
void run(const RouteTask& task, Workspace& workspace, Queue queue);
void run(const DispatchTask& task, Workspace& workspace, Queue queue);
void run(const FfnTask& task, Workspace& workspace, Queue queue);
void run(const ReduceTask& task, Workspace& workspace, Queue queue);
void run(const ExpertsTask& task, Workspace& workspace, Queue queue);
void run(const BlockTask& task, Workspace& workspace, Queue queue);
void run(const AlignTask& task, Workspace& workspace, Queue queue);

// The matrix kernels that the next call on `device` will use: "hopper" or "portable".
const char* path_name(int device);

}  // namespace moe::cuda
