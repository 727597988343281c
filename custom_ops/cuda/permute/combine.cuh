// The weighted sum of each token's rows.
#pragma once

#include "cuda/gpu.cuh"

namespace moe::cuda {

// An expert's output may overflow float16 where its weighted output does not. So a weight below one
// goes on the row before it is stored, and any other is left to the combine.
__device__ __forceinline__ bool goes_on_row(float weight) { return fabsf(weight) < 1.0f; }

struct CombineTask : ReduceTask {  // `ids` may be absent if there is no bias
  int64_t input_pitch;             // in elements
  const void* addend;              // [T,H], optional
  int64_t addend_pitch;
  const float* addend_weights;  // [T], optional
  bool rows_are_scaled;         // by each weight that goes_on_row()
  bool slots_precede_input;     // they were complete before the previous kernel admitted this one
};

void combine(const Gpu& gpu, const CombineTask& task);

}  // namespace moe::cuda
