#include "cuda/ffn/quantized_formats.cuh"
#include "cuda/hopper/ffn.cuh"
#include "cuda/hopper/gemv.cuh"

namespace moe::cuda {
template struct hopper::Ffn<Integer<BFloat16, 8>>;
template struct hopper::Gemv<Integer<BFloat16, 8>>;
template struct hopper::Ffn<Integer<Float16, 8>>;
template struct hopper::Gemv<Integer<Float16, 8>>;
template struct hopper::Ffn<FewRows<Integer<BFloat16, 8>>>;
template struct hopper::Ffn<FewRows<Integer<Float16, 8>>>;
}  // namespace moe::cuda
