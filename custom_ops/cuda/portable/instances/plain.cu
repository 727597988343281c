#include "cuda/portable/ffn.cuh"

namespace moe::cuda {
template struct portable::Ffn<Plain<BFloat16>>;
template struct portable::Ffn<Plain<Float16>>;
}  // namespace moe::cuda
