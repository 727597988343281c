// The router's logits, by the experts' GEMM kernels.
#include <utility>

#include "cpu/backend.h"
#include "cpu/choice.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace moe::cpu {

void run(const RouterTask& task, Workspace& workspace) {
  if (task.tokens == 0) return;
  constexpr int64_t kBlockRows = 48, kTileColumns = 8 * kColumnUnit;
  const Kernels& kernels = choose_kernels();
  // The bias is float32 whatever the weights are, so it joins as an earlier term.
  Projection gate = task.gate;
  const auto* bias = static_cast<const float*>(std::exchange(gate.bias, nullptr));
  const ExpertWeights weights{1, task.gate_dtype, WeightFormat::kDense, {}, gate, gate};

  const int64_t most_rows = std::min(task.tokens, kBlockRows);
  const int64_t blocks = ceil_div(task.tokens, kBlockRows),
                stride = round_up(gate.inputs, kColumnUnit);
  const int64_t accumulator_size =
      most_rows * std::min(round_up(gate.outputs, kColumnUnit), kTileColumns);
  const int64_t thread_size =
      most_rows * stride + accumulator_size +
      kernels.scratch_bytes(weights, most_rows, accumulator_size * sizeof(float)) / sizeof(float);
  const int threads =
      std::min<int64_t>(blocks, threads_for(0.5 * task.tokens * gate.inputs * gate.outputs));
  float* scratch = allocate<float>(workspace, threads * thread_size);

  for_each_item(blocks, threads, [&](int64_t block, int thread) {
    float* widened = scratch + thread * thread_size;
    float* accumulators = widened + most_rows * stride;
    const int64_t first = block * kBlockRows;
    const int rows = std::min(task.tokens - first, kBlockRows);
    const void* inputs[kBlockRows];
    void* results[kBlockRows];
    for (int r = 0; r < rows; ++r) {
      inputs[r] = element(task.input, task.dtype, (first + r) * gate.inputs);
      if (task.dtype == task.gate_dtype) continue;
      kernels.widen(inputs[r], task.dtype, gate.inputs, widened + r * stride);
      inputs[r] = widened + r * stride;
    }
    for (int64_t column = 0; column < gate.outputs; column += kTileColumns) {
      const int columns = std::min(gate.outputs - column, kTileColumns);
      for (int r = 0; r < rows; ++r) results[r] = task.logits + (first + r) * gate.outputs + column;
      const Gemm gemm{weights,
                      gate,
                      0,
                      rows,
                      inputs,
                      1,
                      column,
                      columns,
                      Blocking(weights, gate, rows).k_block(columns),
                      accumulators,
                      accumulators + accumulator_size,
                      results,
                      columns * int64_t{sizeof(float)},
                      task.batch_invariant};
      kernels.multiply(gemm);
      for (int r = 0; r < rows; ++r) {
        kernels.add_term(gemm, {r, 1, bias ? bias + column : nullptr, DType::kFloat32, results[r],
                                DType::kFloat32});
      }
    }
  });
}

}  // namespace moe::cpu
