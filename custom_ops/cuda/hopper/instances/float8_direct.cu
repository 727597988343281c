#include "cuda/ffn/quantized_formats.cuh"
#include "cuda/hopper/ffn.cuh"

namespace moe::cuda {
template struct hopper::Ffn<Float8Direct<BFloat16>>;
template struct hopper::Ffn<Float8Direct<Float16>>;
}  // namespace moe::cuda
