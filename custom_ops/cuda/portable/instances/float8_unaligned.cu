#include "cuda/ffn/quantized_formats.cuh"
#include "cuda/portable/ffn.cuh"

namespace moe::cuda {
template struct portable::Ffn<Float8Unaligned<BFloat16>>;
template struct portable::Ffn<Float8Unaligned<Float16>>;
}  // namespace moe::cuda
