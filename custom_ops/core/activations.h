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

// The coefficients start with the highest power's.
template <class V, class... Lower>
MOE_KERNEL_INLINE V polynomial(V x, float highest, Lower... lower) {
  V sum = V{} + highest;
  ((sum = sum * x + lower), ...);
  return sum;
}

// cap * tanh(x / cap). Near zero the sigmoid's form would cancel, so a series takes over.
template <class Math, class V>
MOE_KERNEL_INLINE V soft_capped(V x, float cap) {
  const V z = x * (1.0f / cap), square = z * z;
  return square < 0.0625f ? x * polynomial(square, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f)
                          : cap * (Math::times_sigmoid(V{} + 2.0f, 2.0f * z) - 1.0f);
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

struct SwigluOutputLimit {
  static constexpr ActivationInfo kInfo{
      "swiglu_output_limit", GateLayout::kHalves, {{"limit", 10.0f}}};

  template <class Math, class V>
  static MOE_KERNEL_INLINE V apply(V gate, V up, const Parameters& parameters) {
    const float limit = parameters[0];
    return at_most(Math::times_sigmoid(gate, gate), limit) * clipped(up, limit);
  }
};

struct SwigluSoftCap {
  static constexpr ActivationInfo kInfo{
      "swiglu_soft_cap", GateLayout::kHalves, {{"gate_cap", 4.0f}, {"up_cap", 25.0f}}};

  template <class Math, class V>
  static MOE_KERNEL_INLINE V apply(V gate, V up, const Parameters& parameters) {
    const auto [gate_cap, up_cap] = parameters;
    return Math::times_sigmoid(soft_capped<Math>(gate, gate_cap), gate) *
           soft_capped<Math>(up, up_cap);
  }
};

struct Geglu {
  static constexpr ActivationInfo kInfo{"geglu", GateLayout::kHalves};

  // The normal distribution function as the sigmoid of a polynomial, fitted to within 4e-8.
  template <class Math, class V>
  static MOE_KERNEL_INLINE V apply(V gate, V up, const Parameters&) {
    const V slope =
        polynomial(at_most(gate * gate, 36.0f), -4.25983068e-11f, 5.71661429e-9f, -3.04866518e-7f,
                   8.26442101e-6f, -1.11940099e-4f, -6.27900590e-5f, 7.26644844e-2f, 1.59577024f);
    return Math::times_sigmoid(gate, gate * slope) * up;
  }
};

struct GegluTanh {
  static constexpr ActivationInfo kInfo{"geglu_tanh", GateLayout::kHalves};

  // (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 sqrt(2 / pi).
  template <class Math, class V>
  static MOE_KERNEL_INLINE V apply(V gate, V up, const Parameters&) {
    return Math::times_sigmoid(gate, 1.59576912f * gate * (1.0f + 0.044715f * gate * gate)) * up;
  }
};

struct Relu2 {
  static constexpr ActivationInfo kInfo{"relu2", GateLayout::kUngated};

  template <class Math, class V>
  static MOE_KERNEL_INLINE V apply(V x, const Parameters&) {
    return x < 0.0f ? 0.0f : x * x;
  }
};

using All = std::tuple<Swiglu, SwigluOai, SwigluLimit, SwigluOutputLimit, SwigluSoftCap, Geglu,
                       GegluTanh, Relu2>;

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
