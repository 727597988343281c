// Compiled once for each decoder, which MOE_DECODER names.
#include "cuda/ffn/formats/decoders.cuh"
#include "cuda/ffn/sm90/grouped/launch.cuh"

namespace moe::cuda::sm90 {

template <class Decoder>
GroupedKernels grouped_kernels() {
  using T = typename Decoder::Element;
  GroupedKernels all;
  if constexpr (!std::is_same_v<Decoder, Fp8Unaligned<T>>) all.general = grouped::kernel<Decoder>();
  if constexpr (Decoder::kIsBox && kPacking<Decoder> > 1)
    all.deep_stages = grouped::kernel<grouped::DeepStages<Decoder>>();
  if constexpr (std::is_same_v<Decoder, Fp8<T>>)
    all.fp8_tensor_cores = grouped::kernel<Fp8Native<T>>();
  return all;
}

template GroupedKernels grouped_kernels<MOE_DECODER<BFloat16>>();
template GroupedKernels grouped_kernels<MOE_DECODER<Float16>>();

}  // namespace moe::cuda::sm90
