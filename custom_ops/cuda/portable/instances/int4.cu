#include "cuda/ffn/quantized_formats.cuh"
#include "cuda/portable/ffn.cuh"

namespace moe::cuda {
template struct portable::Ffn<Integer<BFloat16, 4>>;
template struct portable::Ffn<Integer<Float16, 4>>;
}  // namespace moe::cuda
