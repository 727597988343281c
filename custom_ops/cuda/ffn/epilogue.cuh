// What every kernel does with its float32 accumulators: a scale, a bias and the activation.
#pragma once

#include "cuda/ffn/formats/strip.cuh"

namespace moe::cuda {

// mma.sync and wgmma agree: accumulators[strip][4*g + 2*half + i] is for fragment_column(half) and
// row 8*g + 2*(lane%4) + i.
template <int kRows>
using Accumulators = float[kStrips][kRows / 2];

// A column's value is accumulator * scale() + bias(). Nothing waits for the loads until then.
template <class Decoder>
class ColumnTerms {
 public:
  ColumnTerms() = default;
  // Columns past the last get its terms.
  __device__ __forceinline__ ColumnTerms(const Projection& p, int expert, int column) {
    column = min(column, int(p.outputs) - 1);
    if (Decoder::has_column_scales(p)) scale_ = *Decoder::column_scale(p, expert, column);
    if (p.bias) bias_ = *bias_of(p, expert, column);
  }

  __device__ float scale() const { return Decoder::kAccumulatorScale * float(scale_); }
  __device__ float bias() const { return bias_; }

  static __device__ __forceinline__ bool are_needed(const Projection& p) {
    return Decoder::kAccumulatorScale != 1.0f || Decoder::has_column_scales(p) || p.bias;
  }

  // So that the epilogue does not wait for DRAM.
  static __device__ __forceinline__ void prefetch(const Projection& p, int expert, int column) {
    column = min(column, int(p.outputs) - 1);
    if (Decoder::has_column_scales(p)) cuda::prefetch(Decoder::column_scale(p, expert, column));
    if (p.bias) cuda::prefetch(bias_of(p, expert, column));
  }

 private:
  static __device__ const auto* bias_of(const Projection& p, int expert, int column) {
    return static_cast<const typename Decoder::Element*>(p.bias) + expert * p.outputs + column;
  }

  std::decay_t<decltype(*Decoder::column_scale({}, 0, 0))> scale_ = 1.0f;
  typename Decoder::Element bias_ = 0.0f;
};

template <class Decoder, int kRows>
__device__ __forceinline__ void scale_and_add_bias(const Gemm& gemm, int expert, int panel,
                                                   Accumulators<kRows>& accumulators) {
  if (!ColumnTerms<Decoder>::are_needed(gemm.weights)) return;
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const int strip = i / 2, half = i % 2;
    const ColumnTerms<Decoder> terms(gemm.weights, expert,
                                     gemm.strip_column(panel, strip) + fragment_column(half));
#pragma unroll
    for (int j = 0; j < kRows / 4; ++j) {
      float& value = accumulators[strip][j / 2 * 4 + 2 * half + j % 2];
      value = value * terms.scale() + terms.bias();
    }
  }
}

struct ActivationMath {
  // tanh.approx would be quicker, but has no relative accuracy for negative z.
  static __device__ __forceinline__ float times_sigmoid(float x, float z) {
    float power, reciprocal;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z * -float(M_LOG2E)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0f + power));
    return x * reciprocal;
  }
};

// An ungated formula ignores `up`.
template <class Formula>
__device__ __forceinline__ float activate(Formula, const Activation& activation, float gate,
                                          float up) {
  if constexpr (kIsGated<Formula>) {
    return Formula::template apply<ActivationMath>(gate, up, activation.parameters);
  } else {
    return Formula::template apply<ActivationMath>(gate, activation.parameters);
  }
}

// A gated formula leaves its results in `first`. An ungated one applies to both.
__device__ __forceinline__ void activate_in_place(const Activation& activation,
                                                  Vector<float>& first, Vector<float>& second) {
  with_formula(activation, [&](auto formula) {
#pragma unroll
    for (int i = 0; i < first.kSize; ++i) {
      first.at[i] = activate(formula, activation, first.at[i], second.at[i]);
      if (!kIsGated<decltype(formula)>)
        second.at[i] = activate(formula, activation, second.at[i], 0.0f);
    }
  });
}

// Nearly every model's, and so worth code of its own.
MOE_INLINE bool is_plain_swiglu(const Activation& activation) {
  static_assert(std::is_same_v<std::tuple_element_t<0, formulas::All>, formulas::Swiglu>);
  return activation.formula == 0 && activation.layout == GateLayout::kHalves;
}

// The columns of a panel from which its i-th output is made.
struct OperandColumns {
  int gate, up;

  __device__ __forceinline__ OperandColumns(const Gemm& gemm, int i) : gate(i), up(i) {
    if (!gemm.is_gated()) return;
    const bool interleaved = gemm.activation.layout == GateLayout::kInterleaved;
    gate = interleaved ? 2 * i : i;
    up = gate + (interleaved ? 1 : kStripColumns);
  }
};

}  // namespace moe::cuda
