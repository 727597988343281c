// Paddle's memory and streams for one place, whichever device is current.
#pragma once

#include "core/tensor.h"
#include "cuda/backend.h"
#include "paddle/phi/api/include/tensor.h"

namespace phi {
class DeviceContext;
}

namespace moe::paddle_binding {

// It is the predictor's own while this thread runs one. Tensor::stream() and paddle::empty() are no
// substitute: they go by the current device, and by one table for the whole process, which every
// predictor with a stream of its own overwrites.
const phi::DeviceContext& context_for(const phi::Place& place);

// The memory belongs to the context's stream, or to the CUDA graph that is being captured.
paddle::Tensor empty(const phi::DeviceContext& context, const Shape& shape, paddle::DataType dtype);

paddle::Tensor contiguous_copy(paddle::Tensor tensor);

#ifdef MOE_WITH_CUDA
CUstream_st* stream_of(const phi::DeviceContext& gpu_context);
#endif

}  // namespace moe::paddle_binding
