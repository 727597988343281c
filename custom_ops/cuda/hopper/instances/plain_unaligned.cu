#include "cuda/hopper/ffn.cuh"

namespace moe::cuda {
template struct hopper::Ffn<PlainUnaligned<BFloat16>>;
template struct hopper::Ffn<PlainUnaligned<Float16>>;
}  // namespace moe::cuda
