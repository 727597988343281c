#include "cuda/ffn/quantized_formats.cuh"
#include "cuda/portable/ffn.cuh"

namespace moe::cuda {
template struct portable::Ffn<Float8<BFloat16>>;
template struct portable::Ffn<Float8<Float16>>;
}  // namespace moe::cuda
