// The weighted sum of each token's rows.
#pragma once

#include "cuda/gpu.cuh"

namespace moe::cuda {

struct CombineTask : ReduceTask {  // `ids` may be absent if there is no bias
  int64_t input_pitch;             // in elements
  const void* addend;              // [T,H], optional
  bool slots_precede_input;  // they were complete before the previous kernel admitted this one
};

void combine(const Gpu& gpu, const CombineTask& task);

}  // namespace moe::cuda
