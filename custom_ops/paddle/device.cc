// With this defined, the headers below need those of cuBLAS, cuDNN and more, which users may lack.
#undef PADDLE_WITH_CUDA

#include "device.h"

#include "cpu/buffer_pool.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"

#ifdef MOE_WITH_CUDA
#include <cuda_runtime_api.h>

// phi::GPUContext::stream(), from one of those headers. Only Paddle's GPU builds have it.
[[gnu::weak]] CUstream_st* gpu_context_stream(const phi::DeviceContext*) asm(
    "_ZNK3phi10GPUContext6streamEv");
#endif

namespace moe::paddle_binding {

const phi::DeviceContext& context_for(const phi::Place& place) {
  return *phi::DeviceContextPool::Instance().Get(place);
}

paddle::Tensor empty(const phi::DeviceContext& context, const Shape& shape,
                     paddle::DataType dtype) {
  auto tensor = std::make_shared<phi::DenseTensor>();
  tensor->Resize(common::DDim(shape.begin(), shape.rank()));
  const size_t bytes = tensor->numel() * phi::SizeOf(dtype);
  if (bytes >= cpu::BufferPool::kLeastBytes &&
      context.GetPlace().GetType() == phi::AllocationType::CPU) {
    const auto buffer = cpu::BufferPool::take(bytes);
    tensor->set_type(dtype);
    tensor->ResetHolder({new phi::Allocation(buffer.get(), bytes, context.GetPlace()),
                         [buffer](phi::Allocation* allocation) { delete allocation; }});
  } else {
    context.Alloc(tensor.get(), dtype);
  }
  return paddle::Tensor(tensor);
}

paddle::Tensor contiguous_copy(paddle::Tensor tensor) {
#ifdef MOE_WITH_CUDA
  // Paddle takes the tensor's stream, but launches the copy on the current device.
  if (int current = 0; tensor.is_gpu() && cudaGetDevice(&current) == cudaSuccess) {
    const auto restore = [](int* device) { cudaSetDevice(*device); };
    const std::unique_ptr<int, decltype(restore)> guard(&current, restore);
    cudaSetDevice(tensor.place().GetDeviceId());
    return tensor.contiguous();
  }
#endif
  return tensor.contiguous();
}

#ifdef MOE_WITH_CUDA
CUstream_st* stream_of(const phi::DeviceContext& gpu_context) {
  require<std::runtime_error>(gpu_context_stream, "this Paddle exports no GPUContext::stream()");
  return gpu_context_stream(&gpu_context);
}
#endif

}  // namespace moe::paddle_binding
