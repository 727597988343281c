// Checks the core and the CPU kernels without any framework: check ROUNDS PATH...
//
// Each path must agree with `plain`, which the Python tests hold to an independent reference.
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#include "cases.h"
#include "execute.h"

namespace moe {
namespace {

constexpr char kPathVariable[] = "FASTDEPLOY_MOE_CPU_PATH";

std::vector<const char*> paths;

bool same_bits(const Tensor& a, const Tensor& b) {
  return std::memcmp(a.data, b.data, count_of(a.shape) * size_of(a.dtype)) == 0;
}

// Each row's relative L2 error must be within the dtype's tolerance, or zero if `exact`.
bool is_close(const Tensor& actual, const Tensor& expected, bool exact) {
  const DType dtype = actual.dtype;
  if (size_of(dtype) == 1 || dtype == DType::kInt32 || dtype == DType::kInt64)
    return same_bits(actual, expected);
  const double tolerance = exact                       ? 0
                           : dtype == DType::kBFloat16 ? 1e-2
                           : dtype == DType::kFloat16  ? 2e-3
                                                       : 1e-4;
  for (int64_t row = 0, width = actual.shape.back(); row < actual.shape.rows(); ++row) {
    double error = 0, size = 0;
    for (int64_t i = row * width; i < (row + 1) * width; ++i) {
      const double a = numbers::load(actual.data, dtype, i),
                   b = numbers::load(expected.data, dtype, i);
      if (a != b && !(std::isnan(a) && std::isnan(b))) error += (a - b) * (a - b);
      if (std::isfinite(b)) size += b * b;
    }
    if (!(error <= tolerance * tolerance * size)) return false;
  }
  return true;
}

template <class Op>
std::unique_ptr<Arena> run(Op op, int threads) {
  omp_set_num_threads(threads);
  auto arena = std::make_unique<Arena>();
  execute(op, *arena);
  return arena;
}

template <class Op>
void check(const Op& op, int seed, bool exact = false) {
  setenv(kPathVariable, "plain", 1);
  const auto plain = run(op, 1);
  const std::vector<Tensor>& expected = plain->outputs;
  for (const char* path : paths) {
    setenv(kPathVariable, path, 1);
    const auto serial = run(op, 1), threaded = run(op, 2 + seed % 4);
    for (size_t i = 0; i < expected.size(); ++i) {
      const auto expect = [&](bool holds, const char* fault) {
        require(holds, Op::kName, ", seed ", seed, ": output ", i, fault, ", with ",
                cpu::last_choice());
      };
      expect(is_close(serial->outputs[i], expected[i], exact), " is wrong");
      expect(same_bits(serial->outputs[i], threaded->outputs[i]), " depends on the thread count");
    }
  }
}

// The first few tokens alone must get the bits that they get among all, by whichever kernel.
void check_batch_invariance(ops::Experts all, int seed) {
  all.batch_invariant = true;
  ops::Experts few = all;
  const int64_t tokens = std::min<int64_t>(all.x.shape[0], 1 + seed % 7);
  for (Tensor* tensor : {&few.x, &few.topk_idx, &few.topk_weight})
    tensor->shape = {tokens, tensor->shape.back()};
  if (few.shared_output) few.shared_output->shape = few.x.shape;
  for (const char* path : paths) {
    setenv(kPathVariable, path, 1);
    require(same_bits(run(few, 1)->outputs[0], run(all, 1)->outputs[0]), "seed ", seed,
            ": a token's bits depend on its batch, with ", cpu::last_choice());
  }
}

// Enough rows for several waves of blocks, and enough work for many threads.
ops::Experts large_case(Draw& draw) {
  const int tokens = 600, hidden = 16, width = 1024, experts = 3;
  const DType dtype = DType::kFloat32;
  ExpertArguments weights;
  weights.up_gate.weight = draw.floats({experts, hidden, 2 * width}, dtype, -1, 1);
  weights.down.weight = draw.floats({experts, width, hidden}, dtype, -1, 1);
  weights.quant_method = "none";
  weights.activation = "swiglu";
  return {draw.floats({tokens, hidden}, dtype, -1, 1),
          draw.indices({tokens, 2}, 0, experts - 1),
          draw.floats({tokens, 2}, dtype, 0, 1),
          weights,
          {},
          {}};
}

void check_other_callers(const ops::Experts& op) {
  const auto expected = run(op, 2);
  const auto agrees = [&] { return same_bits(run(op, 2)->outputs[0], expected->outputs[0]); };

  if (const pid_t child = fork()) {
    int status = 0;
    require(waitpid(child, &status, 0) == child && status == 0, "a forked child hung or disagreed");
  } else {
    alarm(60);
    _exit(!agrees());
  }

  std::array<bool, 8> agreed{};
  std::vector<std::thread> callers;
  for (bool& result : agreed) callers.emplace_back([&] { result = agrees(); });
  for (std::thread& caller : callers) caller.join();
  for (bool result : agreed) require(result, "calls from several threads disagreed");
}

void check_all(int rounds) {
  for (int seed = 0; seed < rounds; ++seed) {
    Draw draw(seed);
    check(cases::route(draw), seed);
    check(cases::noaux_tc(draw), seed);
    check(cases::dispatch(draw), seed);
    check(cases::reduce(draw), seed);
    check(cases::align(draw), seed);
    check(cases::ffn(draw), seed);
    check(cases::experts(draw), seed);
    check(cases::shared_expert(draw), seed);
    check(cases::block(draw), seed);
    check_batch_invariance(cases::experts(draw), seed);
    if (seed % 4 == 0) check(cases::deep_expert(draw), seed);
  }
  Draw draw(0);
  for (DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (float factor : {1.0f, 1.5f, 0.3f})
      check(cases::every_pattern(draw, dtype, factor), 0, true);
  }
  ops::Experts large = large_case(draw);
  check(large, 0);
  for (Tensor* per_token : {&large.x, &large.topk_idx, &large.topk_weight}) {
    per_token->shape = {8, per_token->shape.back()};
  }
  check_other_callers(large);
}

}  // namespace
}  // namespace moe

int main(int count, char** arguments) try {
  moe::require(count > 2, "usage: check ROUNDS PATH...");
  moe::paths.assign(arguments + 2, arguments + count);
  moe::check_all(std::stoi(arguments[1]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
