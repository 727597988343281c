// How many threads the CPU kernels take under Paddle.
//
// OpenMP's count alone cannot say. It is 1 if the user asked for 1, but also if nobody asked for
// anything, since importing Paddle sets OMP_NUM_THREADS=1, and again after any predictor has run.
#pragma once

namespace moe::paddle_binding {

// Whether this thread's op is a node of a graph, which a predictor may be running.
inline thread_local bool in_graph = false;

// What the user has just given to Paddle's set_num_threads.
void set_threads(int threads);

// Takes over what was set before this library was loaded. `ranks` processes share the CPUs.
void adopt_threads(int ranks);

}  // namespace moe::paddle_binding
