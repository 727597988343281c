// The kernels that pass once along a row: the GEMMs' epilogues, the reduction and quantisation.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace moe::cpu {
namespace {

struct ActivationMath {
  MOE_INLINE static Floats times_sigmoid(Floats x, Floats z) { return x * sigmoid(z); }
};

// Here and below, `gemm` is passed by value so that no store can alias it.
template <class T, class Formula>
void activate_rows(const Gemm gemm) {
  const Activation activation = gemm.weights.activation;
  for (int row = 0; row < gemm.rows; ++row) {
    T* result = static_cast<T*>(gemm.results[row]);
    const auto column_at = [&](int half, int column) MOE_INLINE_LAMBDA {
      return load(gemm.accumulators_at(row, half, column));
    };
    const auto apply = [&](auto... operands) MOE_INLINE_LAMBDA {
      return Formula::template apply<ActivationMath>(operands..., activation.parameters);
    };
    if constexpr (!kIsGated<Formula>) {
      for_each_vector(gemm.columns, [&](int i, int lanes) MOE_INLINE_LAMBDA {
        store(result + i, apply(column_at(0, i)), lanes);
      });
    } else if (activation.layout == GateLayout::kHalves) {
      for_each_vector(gemm.columns, [&](int i, int lanes) MOE_INLINE_LAMBDA {
        store(result + i, apply(column_at(0, i), column_at(1, i)), lanes);
      });
    } else {
      for_each_vector(gemm.columns / 2, [&](int i, int lanes) MOE_INLINE_LAMBDA {
        const Floats low = column_at(0, 2 * i), high = column_at(0, 2 * i + kLanes);
        store(result + i, apply(even_lanes(low, high), odd_lanes(low, high)), lanes);
      });
    }
  }
}

void activate(const Gemm& gemm) {
  with_type(gemm.weights.dtype, [&](auto type) {
    with_formula(gemm.weights.activation,
                 [&](auto formula) { activate_rows<decltype(type), decltype(formula)>(gemm); });
  });
}

template <class From, class To>
void add_term_as(const Gemm gemm, const Term term) {
  const auto* earlier = static_cast<const From*>(term.earlier);
  for_each_vector(gemm.columns, [&](int i, int lanes) MOE_INLINE_LAMBDA {
    const Floats sum = multiply_add(splat(term.weight), load(gemm.accumulators_at(term.row, 0, i)),
                                    earlier ? load(earlier + i, lanes) : Floats{});
    store(static_cast<To*>(term.result) + i, sum, lanes);
  });
}

void add_term(const Gemm& gemm, const Term& term) {
  with_type(term.earlier_dtype, [&](auto from) {
    with_type(term.result_dtype,
              [&](auto to) { add_term_as<decltype(from), decltype(to)>(gemm, term); });
  });
}

template <class T>
void reduce_token(const ReduceTask& task, int64_t token) {
  struct {
    const T* row;
    const T* bias;
    const T* next_row;  // the next token's, to fetch
    float weight;
  } terms[kMaxTopK];
  const T* input = static_cast<const T*>(task.input);
  int count = 0;
  float total = 0;
  for (int choice = 0; choice < task.top_k; ++choice) {
    const int64_t slot = token * task.top_k + choice, id = task.ids[slot];
    const int64_t row = task.row_of_slot[choice * task.tokens + token];
    if (row < 0 || id < 0) continue;
    const int64_t next = task.row_of_slot[choice * task.tokens + min(token + 1, task.tokens - 1)];
    terms[count++] = {input + row * task.hidden,
                      task.bias ? static_cast<const T*>(task.bias) + id * task.hidden : nullptr,
                      input + (next >= 0 && next < task.rows ? next : row) * task.hidden,
                      task.weights[slot]};
    total += task.weights[slot];
  }
  const float divisor = task.renormalize ? total + kSumEpsilon : 1, scale = task.scale;
  T* output = static_cast<T*>(task.output) + token * task.hidden;
  for_each_vector(task.hidden, [&](int64_t i, int lanes) MOE_INLINE_LAMBDA {
    Floats sum{};
    for (int j = 0; j < count; ++j) {
      __builtin_prefetch(terms[j].next_row + i);
      Floats values = load(terms[j].row + i, lanes);
      if (terms[j].bias) values += load(terms[j].bias + i, lanes);
      sum = multiply_add(splat(terms[j].weight), values, sum);
    }
    store(output + i, sum / divisor * scale, lanes);
  });
}

void reduce(const ReduceTask& task, int64_t token) {
  with_type(task.dtype, [&](auto type) { reduce_token<decltype(type)>(task, token); });
}

// Rounds half away from zero. NaN becomes 0.
MOE_INLINE Words to_int8(Floats values) {
  const Floats clipped = values == values ? clip(values, kInt8Max) : 0;
  const Ints halves = __builtin_convertvector(clipped * 2, Ints);
  return Words(halves - halves / 2) & 0xff;
}

// Rounds to the nearest float8_e4m3fn, ties to even.
MOE_INLINE Words to_float8(Floats values) {
  const Words size = Words(clip(values, kFloat8Max)) & 0x7fffffff;
  // Adding 2^14 rounds to the subnormals' step of 2^-9.
  const Words small = Words(Floats(size) + 0x1p14f) & 0xff;
  const Words normal = (size - (120u << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  const Words finite = (Floats(size) < 0x1p-6f ? small : normal) | (Words(values) >> 24 & 0x80);
  return values == values ? finite : 0x7f;
}

void quantize(const DispatchTask& task, int64_t token, int expert, int64_t row) {
  const bool is_integer = task.permuted_dtype == DType::kInt8;
  const float scale = (is_integer ? kInt8Max : kFloat8Max) * task.in_scale[expert];
  uint8_t* output = static_cast<uint8_t*>(task.permuted) + row * task.hidden;
  with_type(task.dtype, [&](auto type) {
    const auto* input = static_cast<const decltype(type)*>(task.input) + token * task.hidden;
    for_each_vector(task.hidden, [=](int64_t i, int lanes) MOE_INLINE_LAMBDA {
      const Floats scaled = scale * load(input + i, lanes);
      const Shorts codes = narrow(is_integer ? to_int8(scaled) : to_float8(scaled));
      const Bytes bytes = __builtin_convertvector(codes, Bytes);
      __builtin_memcpy(output + i, &bytes, lanes);
    });
  });
}

}  // namespace
}  // namespace moe::cpu
