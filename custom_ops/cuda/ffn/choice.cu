#include <cstdlib>

#include "core/checks.h"
#include "cuda/ffn/choice.cuh"
#include "cuda/ffn/formats/decoders.cuh"

namespace moe::cuda {
namespace {

enum class Path { kPortable, kHopper };

Path path_for(int generation) {
  constexpr const char* kVariable = "FASTDEPLOY_MOE_CUDA_PATH";
  const Path best = generation == 9 ? Path::kHopper : Path::kPortable;
  const char* text = std::getenv(kVariable);
  if (!text || !*text) return best;
  const Path forced =
      parse_mode<Path>(kVariable, text, {{"hopper", Path::kHopper}, {"portable", Path::kPortable}});
  require(forced == best || forced == Path::kPortable, kVariable,
          " must be 'portable' on this GPU, but is '", text, "'");
  return forced;
}

// The kernels that can read some weights.
struct Candidates {
  const char* decoder;
  sm80::GroupedKernels sm80;
  sm90::GroupedKernels sm90;
  GemvKernel gemv;
};

// An interleaved format's sizes are whole vectors, so only a view into a buffer can be unaligned.
bool starts_between_vectors(const ExpertWeights& weights) {
  const auto is_aligned = [](const Projection& p) {
    return is_vector_aligned(p.weight, 0) && is_vector_aligned(p.scale, 0) &&
           is_vector_aligned(p.zero_point, 0);
  };
  return describe(weights.format).interleaved &&
         !(is_aligned(weights.up_gate) && is_aligned(weights.down));
}

Candidates candidates_for(const ExpertWeights& weights) {
  check_row_length("H", weights.hidden());
  check_row_length("I", weights.width());
  return with_half_type(weights.dtype, [&](auto element) {
    return with_decoder<decltype(element)>(weights, [&](auto decoder) {
      using Decoder = decltype(decoder);
      if (starts_between_vectors(weights))
        return Candidates{Decoder::kName, sm80::grouped_kernels<Decoder>()};
      return Candidates{Decoder::kName, sm80::grouped_kernels<Decoder>(),
                        sm90::grouped_kernels<Decoder>(), sm90::gemv_kernel<Decoder>()};
    });
  });
}

bool is_gated(const ExpertWeights& weights) {
  return weights.activation.layout != GateLayout::kUngated;
}

// A strip must lie inside one block of scales, and a gate in the same thread as its up column.
bool may_round_activations(const ExpertWeights& weights) {
  return weights.format == WeightFormat::kBlockFp8 &&
         weights.activation.layout == GateLayout::kHalves && weights.width() % kStripColumns == 0;
}

// There must be too many rows to hide behind the weights, and enough work for each value of the
// input to pay for rounding it.
bool is_worth_rounding(const ExpertWeights& weights, const Workload& workload) {
  return workload.rows_per_expert >= 32 && weights.hidden() >= 1024 && weights.width() >= 256 &&
         workload.top_k * weights.width() >= 512;
}

struct Decision {
  KernelChoice choice;
  const char *kernel, *reason;
};

// Large tiles, of two panels, ask the least of the L2. But each GEMM must have enough of them to
// keep all multiprocessors busy to its end.
GroupedKernel portable_kernel(const Gpu& gpu, const sm80::GroupedKernels& kernels,
                              const ExpertWeights& weights, const Workload& workload) {
  if (workload.rows_per_expert <= 16) return kernels.small;
  if (workload.rows_per_expert <= 80 || !kernels.large.launch) return kernels.medium;
  const double row_tiles =
      workload.rows_per_expert * weights.experts / kernels.large.tile_rows(workload);
  const int64_t columns = std::min(weights.up_gate.outputs, weights.down.outputs);
  const double tiles = row_tiles * ceil_div(columns, 2 * kPanelColumns);
  return tiles >= 2 * gpu.multiprocessors() ? kernels.large : kernels.medium;
}

Decision on_portable_path(const Gpu& gpu, const Candidates& candidates,
                          const ExpertWeights& weights, const Workload& workload,
                          const char* reason) {
  return {
      {portable_kernel(gpu, candidates.sm80, weights, workload)}, "portable grouped GEMM", reason};
}

// `shared` is given if the same Hopper kernels can read it.
Decision decide_on_hopper(const Gpu& gpu, const Candidates& candidates,
                          const ExpertWeights& weights, const ExpertWeights* shared,
                          const Workload& workload) {
  constexpr int kMostRowsPerExpertForDeepStages = 48;
  const auto& [general, deep_stages, fp8_tensor_cores] = candidates.sm90;
  if (!general.launch)
    return on_portable_path(gpu, candidates, weights, workload,
                            "the weights' rows are not aligned vectors");
  KernelChoice choice{general};
  choice.takes_shared_expert = shared;

  // These two round differently from the rest, which all give a token the same bits.
  if (!workload.batch_invariant) {
    const bool gemv_takes_shared = shared && is_gated(*shared);
    const bool gemv_applies = candidates.gemv && is_gated(weights) && !workload.has_gaps &&
                              is_vector_aligned(workload.input, 0);
    const auto plan =
        gemv_applies
            ? sm90::gemv::plan(gpu, weights, gemv_takes_shared ? shared->width() : 0, workload)
            : std::nullopt;
    if (plan) {
      choice.gemv = candidates.gemv;
      choice.gemv_plan = *plan;
      choice.takes_shared_expert = gemv_takes_shared;
      return {choice, "hopper GEMV", "so few slots need no sort"};
    }
    if (fp8_tensor_cores.launch && may_round_activations(weights) &&
        is_worth_rounding(weights, workload)) {
      choice.grouped = fp8_tensor_cores;
      choice.fp8_activations = true;
      choice.takes_shared_expert = shared && may_round_activations(*shared);
      return {choice, "hopper grouped GEMM with fp8 activations", "arithmetic is the limit"};
    }
  }
  if (deep_stages.launch && workload.rows_per_expert <= kMostRowsPerExpertForDeepStages) {
    choice.grouped = deep_stages;
    return {choice, "hopper grouped GEMM with deep stages", "memory is the limit"};
  }
  return {choice, "hopper grouped GEMM", "no special kernel applies"};
}

Decision decide(const Gpu& gpu, const Candidates& candidates, const ExpertWeights& weights,
                const std::optional<ExpertWeights>& shared, const Workload& workload) {
  switch (path_for(gpu.generation())) {
    case Path::kPortable:
      return on_portable_path(gpu, candidates, weights, workload, "the Hopper path is not in use");
    case Path::kHopper:
      const bool is_alike =
          shared && candidates_for(*shared).sm90.general.launch == candidates.sm90.general.launch;
      return decide_on_hopper(gpu, candidates, weights, is_alike ? &*shared : nullptr, workload);
  }
  __builtin_unreachable();
}

}  // namespace

std::vector<ChoiceRecord>& choices_of_last_op() {
  thread_local std::vector<ChoiceRecord> records;
  return records;
}

KernelChoice choose_kernels(const Gpu& gpu, const ExpertWeights& weights, const Workload& workload,
                            const std::optional<ExpertWeights>& shared) {
  const Candidates candidates = candidates_for(weights);
  const auto [choice, kernel, reason] = decide(gpu, candidates, weights, shared, workload);
  choices_of_last_op().push_back({kernel, candidates.decoder, reason, workload.rows_per_expert});
  return choice;
}

const char* path_name(int device) {
  const Path path = path_for(attribute_of(device, cudaDevAttrComputeCapabilityMajor));
  return path == Path::kHopper ? "hopper" : "portable";
}

}  // namespace moe::cuda
