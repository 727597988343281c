#include "cuda/hopper/ffn.cuh"
#include "cuda/hopper/gemv.cuh"

namespace moe::cuda {
template struct hopper::Ffn<Plain<BFloat16>>;
template struct hopper::Gemv<Plain<BFloat16>>;
template struct hopper::Ffn<Plain<Float16>>;
template struct hopper::Gemv<Plain<Float16>>;
}  // namespace moe::cuda
