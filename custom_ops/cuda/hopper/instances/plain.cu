#include "cuda/hopper/ffn.cuh"

namespace moe::cuda {
template struct hopper::Ffn<Plain<BFloat16>>;
template struct hopper::Ffn<Plain<Float16>>;
}  // namespace moe::cuda
