// Compiled once for each decoder, which MOE_DECODER names.
#include "cuda/ffn/formats/decoders.cuh"
#include "cuda/ffn/sm80/grouped_gemm.cuh"

namespace moe::cuda::sm80 {

template <class Decoder, class Shape>
GroupedKernel with_tiles() {
  return {[](const Workload&) { return Shape::kRows; }, launch<Decoder, Shape>, kMmaRows};
}

template <class Decoder>
GroupedKernels grouped_kernels() {
  // With few rows, 4-bit weights wait for their decoding, and all others for memory.
  constexpr int kSmallBlocks = kPacking<Decoder> == 4 ? 4 : 2;
  // Unaligned dense weights take a fifth longer in tiles of 32 rows.
  constexpr int kSmallRows = Decoder::kIsBox ? 32 : 64;
  // A square part reads the least shared memory, but two warps would decode each weight.
  constexpr int kWarpsDown = kIsDense<Decoder> ? 2 : 1;

  GroupedKernels kernels;
  kernels.small = with_tiles<Decoder, TileShape<1, kSmallRows, kSmallBlocks>>();
  kernels.medium = with_tiles<Decoder, TileShape<1, 96, 2>>();
  if constexpr (Decoder::kIsBox)
    kernels.large = with_tiles<Decoder, TileShape<2, 128, 1, kWarpsDown>>();
  return kernels;
}

template GroupedKernels grouped_kernels<MOE_DECODER<BFloat16>>();
template GroupedKernels grouped_kernels<MOE_DECODER<Float16>>();

}  // namespace moe::cuda::sm80
