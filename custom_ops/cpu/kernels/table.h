// The table of kernels for the instruction set that MOE_SIMD_HEADER describes.
#pragma once

#include "cpu/kernels/plain_product.h"
#include "cpu/kernels/quantized_product.h"
#include "cpu/kernels/routing.h"
#include "cpu/kernels/rows.h"

namespace moe::cpu {
namespace {

// Calls body with a value of the activations' type, and the product for these weights.
template <class Body>
void with_product(const ExpertWeights& weights, const Projection& matrix, Body body) {
  with_type(weights.dtype, [&](auto type) {
    using Math = MathFor<decltype(type)>;
    switch (weights.format) {
      case WeightFormat::kDense:
        if (matrix.layout == WeightLayout::kKN) return body(type, PlainProduct<decltype(type)>{});
        return body(type, QuantizedProduct<Math, Dense<decltype(type)>>{});
      case WeightFormat::kInt8:
        return body(type, QuantizedProduct<Math, Integers<8>>{});
      case WeightFormat::kInt4:
        return body(type, QuantizedProduct<Math, Integers<4>>{});
      case WeightFormat::kBlockFp8:
        return body(type, QuantizedProduct<Math, Float8Blocks>{});
      case WeightFormat::kMxfp4:
      case WeightFormat::kNvfp4:
      case WeightFormat::kFp8:
        return;  // run() has refused them
    }
  });
}

size_t scratch_bytes(const ExpertWeights& weights, int rows) {
  size_t bytes = 0;
  for (const Projection* matrix : {&weights.up_gate, &weights.down}) {
    with_product(weights, *matrix, [&](auto, auto kernel) {
      bytes = max(bytes, round_up(kernel.scratch_bytes(matrix->inputs, rows), kCacheLine));
    });
  }
  return bytes;
}

template <class T>
void add_bias(const Product& product) {
  const T* bias =
      static_cast<const T*>(product.matrix.bias) + product.expert * product.matrix.outputs;
  for (int row = 0; row < product.rows; ++row) {
    for (int half = 0; half < product.halves; ++half) {
      const T* values = bias + product.column_of(half, 0);
      for_each_vector(product.columns, [&](int i, int lanes) MOE_INLINE_LAMBDA {
        float* sums = product.sums_at(row, half, i);
        store(sums, load(sums) + load(values + i, lanes));
      });
    }
  }
}

void multiply(const Product& product) {
  with_product(product.weights, product.matrix, [&](auto type, auto kernel) {
    kernel.template multiply<decltype(type)>(product);
    if (product.matrix.bias) add_bias<decltype(type)>(product);
  });
}

void widen(const void* from, DType dtype, int64_t count, float* to) {
  with_type(dtype, [&](auto type) {
    FloatMath::convert(static_cast<const decltype(type)*>(from), count, to);
  });
}

constexpr Kernels kKernels{route,         reduce,   quantize, widen,
                           scratch_bytes, multiply, activate, add_term};

}  // namespace
}  // namespace moe::cpu
