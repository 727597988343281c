#include "cuda/portable/ffn.cuh"

namespace moe::cuda {
template struct portable::Ffn<PlainUnaligned<BFloat16>>;
template struct portable::Ffn<PlainUnaligned<Float16>>;
}  // namespace moe::cuda
