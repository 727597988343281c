// A piece's product, on the 16-bit tensor cores and as accurate as float32.
//
// A float32 is cut into three bfloat16 terms, or two float16 ones. The tensor cores round their
// accumulators towards zero, so they sum only one piece, and its leading terms last.
#pragma once

#include "cuda/mma_sync.cuh"
#include "cuda/routing/router_gemm/problem.cuh"

namespace moe::cuda::router {

inline constexpr int kMmaTokens = 8, kStepInputs = 16, kSteps = kPieceInputs / kStepInputs;
inline constexpr int kLaneInputs = kPieceInputs / 4;

// The four lanes of a quad take turns at runs of inputs. wgmma has runs of 2. With mma.sync we load
// both operands, so a step's inputs can be in any order, and the loads can be wider.
inline constexpr int kWgmmaRun = 2, kMmaRun = 4;

template <int kRun>
__device__ __forceinline__ int first_input_of(int run) {
  return (4 * run + lane_index() % 4) * kRun;
}

// A lane's two experts are neighbours, so that one load or store has both.
__device__ __forceinline__ int first_expert_of_lane() { return lane_index() / 4 * 2; }

// What the tensor cores multiply, for tokens of type T.
template <class T>
using Term = std::conditional_t<std::is_same_v<T, Float16>, Float16, BFloat16>;

template <class T>
inline constexpr int kTermsOfFloat = std::is_same_v<T, Float16> ? 2 : 3;

// Returns the leading bits of two values, and leaves them the rest.
template <class T>
__device__ __forceinline__ uint32_t take_term(float& even, float& odd) {
  if constexpr (std::is_same_v<T, Float16>) {
    const __half2 term = __floats2half2_rn(even, odd);
    even -= __low2float(term), odd -= __high2float(term);
    return bit_cast<uint32_t>(term);
  } else {
    const uint32_t low = __float_as_uint(even), high = __float_as_uint(odd);
    even -= __uint_as_float(low & 0xffff0000), odd -= __uint_as_float(high & 0xffff0000);
    return __byte_perm(low, high, 0x7632);
  }
}

// A lane's part of the logits of a warp's experts and kTokens tokens.
template <int kTokens>
struct Accumulators {
  static constexpr int kSize = kTokens / 2;
  float at[kSize];

  // Calls use(token, logits) with those of the lane's two experts.
  template <class Use>
  __device__ __forceinline__ void for_each_token(Use use) const {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      const int first = i / 2 * 4 + i % 2;
      use(i / 2 * kMmaTokens + lane_index() % 4 * 2 + i % 2, float2{at[first], at[first + 2]});
    }
  }
};

// A lane's part of a piece of its two experts.
struct WeightPiece {
  float at[2][kLaneInputs];

  // Most published routers are exact in 16 bits, and then one term is enough.
  template <class T>
  __device__ __forceinline__ bool has_lower_terms() const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 2 * kLaneInputs; ++i) bits |= __float_as_uint(at[i % 2][i / 2]);
    constexpr int kMantissaBits = std::is_same_v<T, Float16> ? 10 : 7;
    return bits << (9 + kMantissaBits);
  }
};

// The leading terms of a piece of weights, as M operands.
template <class T, int kTerms>
class WeightTerms {
 public:
  uint32_t at[kTerms][kSteps][4];

  __device__ __forceinline__ explicit WeightTerms(WeightPiece piece) {
#pragma unroll
    for (int expert = 0; expert < 2; ++expert) {
      float* weights = piece.at[expert];
      units_[expert] = std::is_same_v<T, Float16> ? scale_to_float16(weights) : 1.0f;
#pragma unroll
      for (int i = 0; i < kTerms * kLaneInputs / 2; ++i) {
        const int term = i % kTerms, pair = i / kTerms;
        at[term][pair / 2][pair % 2 * 2 + expert] =
            take_term<T>(weights[2 * pair], weights[2 * pair + 1]);
      }
    }
  }

  // Adds products of these terms to `sums`.
  template <int kTokens>
  __device__ __forceinline__ void add(const Accumulators<kTokens>& products, float* sums) const {
#pragma unroll
    for (int i = 0; i < products.kSize; ++i) sums[i] += products.at[i] * units_[i / 2 % 2];
  }

 private:
  // Moves a quad's weights to the top of float16's range. Returns the power of two that undoes it.
  static __device__ __forceinline__ float scale_to_float16(float* weights) {
    float largest = 0x1p-64f;  // so that the inverse exists
#pragma unroll
    for (int i = 0; i < kLaneInputs; ++i) largest = fmaxf(largest, fabsf(weights[i]));
    for (int lane : {1, 2}) largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, lane));
    const uint32_t unit = (__float_as_uint(largest) & 0x7f800000) - (14 << 23);
    const float inverse = __uint_as_float(2 * __float_as_uint(1.0f) - unit);
#pragma unroll
    for (int i = 0; i < kLaneInputs; ++i) weights[i] *= inverse;
    return __uint_as_float(unit);
  }

  float units_[2];
};

// Calls use(terms) with as few terms as hold the weights.
template <class T, class Use>
__device__ __forceinline__ void with_terms(const WeightPiece& piece, bool has_lower_terms,
                                           Use use) {
  has_lower_terms ? use(WeightTerms<T, kTermsOfFloat<T>>(piece)) : use(WeightTerms<T, 1>(piece));
}

// Calls multiply(step, weight's term, token's term) in the one order that all kernels keep.
// Products that float32 would not notice are left out.
template <class T, int kWeightTerms, class Multiply>
__device__ __forceinline__ void for_each_product(Multiply multiply) {
  constexpr int kTokenTerms = sizeof(T) == 2 ? 1 : kTermsOfFloat<T>;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int i = kWeightTerms * kTokenTerms - 1; i > 0; --i) {
      if (i / kTokenTerms + i % kTokenTerms < kTermsOfFloat<T>)
        multiply(step, i / kTokenTerms, i % kTokenTerms);
    }
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) multiply(step, 0, 0);
}

// A lane's part of a piece of one row, in the order of mma.sync.
template <class T>
struct RowPiece {
  // As words, or the compiler gives each 16-bit value a register.
  using Run = Vector<uint32_t, kMmaRun * sizeof(T) / 4>;
  Run runs[kSteps];

  __device__ __forceinline__ float operator[](int i) const {
    return bit_cast<Vector<T, kMmaRun>>(runs[i / kMmaRun]).at[i % kMmaRun];
  }

  __device__ __forceinline__ uint32_t term(int index, int step, int pair) const {
    if constexpr (sizeof(T) == 2) return runs[step].at[pair];
    float even = (*this)[step * kMmaRun + 2 * pair], odd = (*this)[step * kMmaRun + 2 * pair + 1];
    for (int i = 0; i < index; ++i) take_term<T>(even, odd);
    return take_term<T>(even, odd);
  }
};

// With mma.sync. A quad has a token of each part.
template <class T, int kTerms, int kParts>
__device__ __forceinline__ void add_product(const WeightTerms<T, kTerms>& weights,
                                            const RowPiece<T> (&tokens)[kParts], float* sums) {
  Accumulators<kParts * kMmaTokens> products = {};
  for_each_product<T, kTerms>([&](int step, int weight_term, int token_term) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint32_t pairs[] = {tokens[part].term(token_term, step, 0),
                                tokens[part].term(token_term, step, 1)};
      mma<Term<T>>(products.at + 4 * part, weights.at[weight_term][step], pairs);
    }
  });
  weights.add(products, sums);
}

}  // namespace moe::cuda::router
