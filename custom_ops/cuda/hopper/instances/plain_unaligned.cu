#include "cuda/hopper/ffn.cuh"
#include "cuda/hopper/gemv.cuh"

namespace moe::cuda {
template struct hopper::Ffn<PlainUnaligned<BFloat16>>;
template struct hopper::Gemv<PlainUnaligned<BFloat16>>;
template struct hopper::Ffn<PlainUnaligned<Float16>>;
template struct hopper::Gemv<PlainUnaligned<Float16>>;
}  // namespace moe::cuda
