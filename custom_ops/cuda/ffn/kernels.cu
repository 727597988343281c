#include <cstdlib>

#include "core/checks.h"
#include "cuda/ffn/float8_precision.cuh"
#include "cuda/ffn/kernels.cuh"
#include "cuda/ffn/quantized_formats.cuh"

namespace moe::cuda {
namespace {

bool uses_hopper(const Gpu& gpu) {
  constexpr const char* kVariable = "FASTDEPLOY_MOE_CUDA_PATH";
  const char* forced = std::getenv(kVariable);
  if (!forced || !*forced) return gpu.is_hopper();
  const bool hopper = parse_mode<bool>(kVariable, forced, {{"hopper", true}, {"portable", false}});
  require(!hopper || gpu.is_hopper(), kVariable,
          " must be 'portable' on this GPU, but is 'hopper'");
  return hopper;
}

template <class Format>
Kernels portable_kernels() {
  return {portable::Ffn<Format>::tile_rows, portable::Ffn<Format>::launch, nullptr};
}

template <class Format>
Kernels kernels_of(bool hopper) {
  if (!hopper) return portable_kernels<Format>();
  return {hopper::Ffn<Format>::tile_rows, hopper::Ffn<Format>::launch,
          hopper::Gemv<Format>::launch};
}

constexpr int kMostRowsPerExpertToPack = 48;

template <class Format>
Kernels quantized_kernels(Workload workload, bool hopper) {
  Kernels kernels = kernels_of<Format>(hopper);
  if (hopper && workload.rows_per_expert <= kMostRowsPerExpertToPack) {
    kernels.tile_rows = hopper::Ffn<FewRows<Format>>::tile_rows;
    kernels.ffn = hopper::Ffn<FewRows<Format>>::launch;
  }
  return kernels;
}

template <class T>
Kernels kernels_for(const ExpertWeights& weights, Workload workload, bool hopper) {
  const auto aligned = [&](int element_bytes) {
    return is_vector_aligned(weights.up_gate.weight, weights.hidden() * element_bytes) &&
           is_vector_aligned(weights.down.weight, weights.width() * element_bytes);
  };
  switch (weights.format) {
    case WeightFormat::kInt8:
      return quantized_kernels<Integer<T, 8>>(workload, hopper);
    case WeightFormat::kInt4:
      return quantized_kernels<Integer<T, 4>>(workload, hopper);
    case WeightFormat::kBlockFp8:
      if (!aligned(1)) return portable_kernels<Float8Unaligned<T>>();
      if (const auto residuals = choose_float8_residuals(weights, workload); hopper && residuals) {
        return {hopper::Ffn<Float8Direct<T>>::tile_rows, hopper::Ffn<Float8Direct<T>>::launch,
                nullptr, residuals};
      }
      return quantized_kernels<Float8<T>>(workload, hopper);
    default:
      return aligned(2) ? kernels_of<Plain<T>>(hopper) : kernels_of<PlainUnaligned<T>>(hopper);
  }
}

// The integer layouts are read only in aligned vectors. Their sizes are always whole vectors, so
// only a view into the middle of a buffer has to be moved.
void align_integer_weights(const Gpu& gpu, Workspace& workspace, ExpertWeights& weights) {
  const auto align = [&](const void*& data, int64_t bytes) {
    if (is_vector_aligned(data, 0)) return;
    void* copy = workspace.allocate(bytes);
    check(cudaMemcpyAsync(copy, data, bytes, cudaMemcpyDeviceToDevice, gpu.stream()));
    data = copy;
  };
  for (Projection* p : {&weights.up_gate, &weights.down}) {
    const int64_t columns = weights.experts * p->outputs;
    align(p->weight, columns * p->inputs * bits_of(weights.format) / 8);
    align(p->scale, columns * ceil_div(p->inputs, p->group_size) * 2);
  }
}

}  // namespace

Kernels choose_kernels(const Gpu& gpu, Workspace& workspace, ExpertWeights& weights,
                       Workload workload) {
  check_row_length("H", weights.hidden());
  check_row_length("I", weights.width());
  if (weights.format == WeightFormat::kInt8 || weights.format == WeightFormat::kInt4) {
    align_integer_weights(gpu, workspace, weights);
  }
  return with_half_type(weights.dtype, [&](auto element) {
    return kernels_for<decltype(element)>(weights, workload, uses_hopper(gpu));
  });
}

const char* path_name(int device) {
  return uses_hopper(Gpu({device, nullptr})) ? "hopper" : "portable";
}

}  // namespace moe::cuda
