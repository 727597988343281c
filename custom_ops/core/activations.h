// The activations, one record each. Both devices run these formulas: V is a float on a GPU and a
// vector on a CPU, and Math::times_sigmoid(x, z) is the device's x * sigmoid(z). All pass NaN on.
#pragma once

#include <tuple>

#include "core/scalar.h"

namespace moe {

// Where the first matrix has feature i's gate and up columns.
enum class GateLayout {
  kHalves,       // i and I + i
  kInterleaved,  // 2i and 2i + 1
  kUngated,      // only i
};

inline constexpr int kMaxActivationParameters = 2;

struct ActivationInfo {
  struct Parameter {
    const char* name;
    float fallback;
  };

  const char* name;
  GateLayout layout;  // the default; a gated formula takes either gated layout
  Parameter parameters[kMaxActivationParameters] = {};
};

namespace formulas {

using Parameters = float[kMaxActivationParameters];

template <class V>
MOE_KERNEL_INLINE V at_most(V x, float limit) {
  return x > limit ? limit : x;
}

template <class V>
MOE_KERNEL_INLINE V clipped(V x, float limit) {
  return x < -limit ? -limit : at_most(x, limit);
}

struct Swiglu {
  static constexpr ActivationInfo kInfo{"swiglu", GateLayout::kHalves};

  template <class Math, class V>
  static MOE_KERNEL_INLINE V apply(V gate, V up, const Parameters&) {
    return Math::times_sigmoid(gate, gate) * up;
  }
};

struct SwigluOai {
  static constexpr ActivationInfo kInfo{
      "swigluoai", GateLayout::kInterleaved, {{"alpha", 1.702f}, {"limit", 7.0f}}};

  template <class Math, class V>
  static MOE_KERNEL_INLINE V apply(V gate, V up, const Parameters& parameters) {
    const auto [alpha, limit] = parameters;
    gate = at_most(gate, limit);
    return Math::times_sigmoid(gate, alpha * gate) * (clipped(up, limit) + 1.0f);
  }
};

struct SwigluLimit {
  static constexpr ActivationInfo kInfo{"swiglu_limit", GateLayout::kHalves, {{"limit", 10.0f}}};

  template <class Math, class V>
  static MOE_KERNEL_INLINE V apply(V gate, V up, const Parameters& parameters) {
    const float limit = parameters[0];
    return Swiglu::apply<Math>(at_most(gate, limit), clipped(up, limit), parameters);
  }
};

using All = std::tuple<Swiglu, SwigluOai, SwigluLimit>;

}  // namespace formulas

struct Activation {
  int formula;  // its index in formulas::All
  GateLayout layout;
  formulas::Parameters parameters;

  MOE_INLINE constexpr int columns_per_feature() const {
    return layout == GateLayout::kUngated ? 1 : 2;
  }
};

template <class Formula>
inline constexpr bool kIsGated = Formula::kInfo.layout != GateLayout::kUngated;

// Calls body(Formula{}) with the activation's record.
template <int kIndex = 0, class Body>
MOE_KERNEL_INLINE void with_formula(const Activation& activation, Body&& body) {
  if constexpr (kIndex + 1 < std::tuple_size_v<formulas::All>) {
    if (activation.formula != kIndex) return with_formula<kIndex + 1>(activation, body);
  }
  body(std::tuple_element_t<kIndex, formulas::All>{});
}

}  // namespace moe
