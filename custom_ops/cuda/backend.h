// The CUDA back end. Calls only enqueue work; this header needs no CUDA toolkit.
#pragma once

#include <string>

#include "core/tasks.h"

struct CUstream_st;

namespace moe::cuda {

struct Queue {
  int device;
  CUstream_st* stream;
};

// For each task of core/tasks.h.
template <class Task>
void run(const Task& task, Workspace& workspace, Queue queue);

// The matrix kernels that the next call on `device` will use: "hopper" or "portable".
const char* path_name(int device);

// Which matrix kernels this thread's last op chose, and why. Empty if it needed none.
std::string last_choice();

}  // namespace moe::cuda
