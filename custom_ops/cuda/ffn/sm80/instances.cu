// Compiled once for each decoder, which MOE_DECODER names.
#include "cuda/ffn/formats/decoders.cuh"
#include "cuda/ffn/sm80/grouped_gemm.cuh"

namespace moe::cuda::sm80 {

template <class Decoder>
GroupedKernel grouped_kernel() {
  return {[](const Workload&) { return kTileRows<Decoder>; }, launch<Decoder>, kRowGranule};
}

template GroupedKernel grouped_kernel<MOE_DECODER<BFloat16>>();
template GroupedKernel grouped_kernel<MOE_DECODER<Float16>>();

}  // namespace moe::cuda::sm80
