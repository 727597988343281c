#include "cuda/ffn/quantized_formats.cuh"
#include "cuda/hopper/ffn.cuh"
#include "cuda/hopper/gemv.cuh"

namespace moe::cuda {
template struct hopper::Ffn<Float8<BFloat16>>;
template struct hopper::Gemv<Float8<BFloat16>>;
template struct hopper::Ffn<Float8<Float16>>;
template struct hopper::Gemv<Float8<Float16>>;
template struct hopper::Ffn<FewRows<Float8<BFloat16>>>;
template struct hopper::Ffn<FewRows<Float8<Float16>>>;
}  // namespace moe::cuda
