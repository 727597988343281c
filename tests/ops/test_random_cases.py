"""Seeded random calls: each equals the reference or gets the documented error.

`--cases N` sets how many run on each back end. A failure names its seed, which
`--first-case SEED --cases 1` repeats.
"""

import numpy as np
import pytest
from support.backends import Shifted
from support.checks import verify, verify_bad_indices
from support.problems import (
    ACTIVATIONS,
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    MATRIX_OPS,
    OPS,
    QUANTIZED_FORMATS,
    Problem,
    floats,
    low_latency_layout,
)

from fastdeploy_moe.activations import FORMULAS
from fastdeploy_moe.formats import weight_format
from fastdeploy_moe.testing.weights import map_arrays

CASES_PER_TEST = 50
SPECIAL_LOGITS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 1e30, -1e30, 1e-30, 100.0, -100.0]


def pytest_generate_tests(metafunc):
    first = metafunc.config.getoption("first_case")
    seeds = range(first, first + metafunc.config.getoption("cases"))
    batches = [seeds[at : at + CASES_PER_TEST] for at in range(0, len(seeds), CASES_PER_TEST)]
    metafunc.parametrize("seeds", batches, ids=lambda batch: f"from-{batch.start}")


class Case:
    """One random call. The method named after its op draws that op's options."""

    def __init__(self, seed, on_gpu):
        self.rng = np.random.default_rng(seed)
        self.op = self.pick(
            *OPS, "moe_block", "moe_block", "moe_experts", "moe_expert_dispatch", "moe_route"
        )
        self.problem = self.draw_problem(seed, on_gpu)
        self.arguments = self.problem.arguments(self.op)
        self.corruption = None
        getattr(self, self.op)(self.arguments)
        self.arguments = map_arrays(self.maybe_shift, self.arguments)

    def maybe_shift(self, array):
        return array.view(Shifted) if self.chance(0.1) else array

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def size(self, most):
        """1 to `most`, even on a log scale, and often at or beside a power of two."""
        size = most ** self.rng.random()
        if self.chance(0.3):
            size = 2 ** round(np.log2(size)) + self.pick(-1, 0, 1)
        return min(max(round(size), 1), most)

    def length(self, step):
        return -(-self.size(320) // step) * step

    def divisor(self, number, most):
        return self.pick(*(d for d in range(1, min(number, most) + 1) if number % d == 0))

    def draw_problem(self, seed, on_gpu):
        matrices = self.op in (*MATRIX_OPS, "moe_block")
        takes_any = self.op != "fused_expert_moe"
        method, group_size = self.pick(*QUANTIZED_FORMATS, *[("none", -1)] * 14)
        step = max(weight_format(method).size_multiple, self.pick(1, 8, 64))
        experts = self.size(24 if matrices else 4096)
        top_k = self.size(min(experts, 64))
        most_tokens = 1500 // top_k if matrices else min(60_000 // experts, 6000 // top_k)
        problem = Problem(
            tokens=0 if self.chance(0.02) else self.size(most_tokens),
            hidden=self.length(step),
            width=self.length(step),
            experts=experts,
            top_k=top_k,
            dtype=self.pick(BF16, BF16, FP16, BF16 if matrices and on_gpu else FP32),
            activation=self.pick("swiglu", *FORMULAS, *ACTIVATIONS) if takes_any else "swiglu",
            biases=self.chance(),
            quant_method=method,
            group_size=group_size,
            skew=self.pick(0, 0, 1, 10),
            seed=seed,
            layout=self.pick("kn", *LAYOUTS) if takes_any and method == "none" else "kn",
        )
        if matrices and on_gpu and self.chance(0.05):
            return self.with_fp8_activations(problem)
        return problem

    def with_fp8_activations(self, problem):
        experts = min(problem.experts, 4)
        return problem.but(
            tokens=100 + self.size(400),
            hidden=1008 + 16 * self.size(32),
            width=192 + 64 * self.size(16),
            experts=experts,
            top_k=int(self.rng.integers(experts)) + 1,
            quant_method="block_wise_fp8",
            group_size=-1,
            layout="kn",
        )

    def roughen(self, logits):
        if self.chance(0.3):
            logits[...] = np.round(logits * self.pick(1, 4, 50))
        special = self.rng.random(logits.shape) < self.pick(0, 0, 0.02, 0.5, 1)
        logits[special] = self.rng.choice(SPECIAL_LOGITS, special.sum())

    def groups(self):
        experts = self.problem.experts
        n_group = self.divisor(experts, experts)
        fewest = -(-self.problem.top_k * n_group // experts)
        return {"n_group": n_group, "topk_group": int(self.rng.integers(fewest, n_group + 1))}

    def factor(self):
        return self.pick(1.0, 2.5, 0.125, -1.0)

    def skip_some(self, indices):
        skipped = self.rng.random(indices.shape) < self.pick(0, 0.1, 0.9)
        return np.where(skipped, self.pick(-1, -(2**31)), indices).astype(self.index_dtype())

    def any_ids(self, experts):
        shape = (self.problem.tokens, self.problem.top_k)
        return self.skip_some(self.rng.integers(0, self.size(experts), shape))

    def index_dtype(self):
        return self.pick(np.int32, np.int64)

    def maybe_corrupt(self, name, limit, token_axis):
        """Puts an index of `limit` or more in one slot of the argument."""
        indices = self.arguments[name].copy()
        if indices.size and self.chance(0.1):
            position = tuple(self.rng.integers(indices.shape))
            indices[position] = self.pick(limit, limit + 1, np.iinfo(indices.dtype).max)
            self.corruption = ({name: indices}, [position[token_axis]])
            return position
        return None

    def moe_route(self, arguments):
        self.roughen(arguments["gating_output"])
        self.routing_options(arguments, "none")

    def routing_options(self, arguments, *other_scorings):
        arguments["scoring"] = self.pick("softmax", "sigmoid", "sqrt_softplus", *other_scorings)
        arguments["renormalize"] = self.chance()
        arguments["routed_scaling_factor"] = self.factor()
        if self.chance():
            arguments.update(self.groups(), group_score=self.pick("top2", "max"))

    def moe_topk_select(self, arguments):
        self.roughen(arguments["gating_logits"])
        arguments["apply_norm_weight"] = self.chance()

    def noaux_tc(self, arguments):
        self.roughen(arguments["scores_with_bias"])
        arguments.update(self.groups(), renormalize=self.chance())
        arguments["routed_scaling_factor"] = self.factor()

    def moe_expert_dispatch(self, arguments):
        self.roughen(arguments["gating_output"])
        arguments["topk_only_mode"] = self.chance(0.3)
        if self.chance(0.3):
            arguments.update(group_moe=True, gating_correction_bias=None)
            arguments["moe_topk"] = self.divisor(self.problem.experts, 64)
        if self.chance(0.3):
            arguments["moe_quant_type"] = self.pick("w4a8", "w4afp8")
            arguments["w4a8_in_scale"] = floats(self.rng.uniform(0.01, 1, self.problem.experts))

    def moe_expert_reduce(self, arguments):
        rows, ids = "permute_indices_per_token", "top_k_indices"
        arguments.update(norm_topk_prob=self.chance(), routed_scaling_factor=self.factor())
        arguments[rows], arguments[ids] = map(self.skip_some, (arguments[rows], arguments[ids]))
        if position := self.maybe_corrupt(rows, len(arguments["ffn_out"]), token_axis=1):
            arguments[ids][position[::-1]] = 0  # or the slot might be skipped unread

    def moe_align_block_size(self, arguments):
        arguments.update(topk_ids=self.any_ids(self.problem.experts), block_size=self.size(256))

    def moe_experts(self, arguments):
        experts = local = self.problem.experts
        if self.chance(0.3):
            experts += self.size(200)
            arguments["expert_map"] = self.rng.integers(-local, local, experts, np.int32)
        if "expert_map" in arguments or self.chance():
            arguments["topk_idx"] = self.any_ids(experts)
        if self.chance(0.3):
            arguments["shared_output"] = arguments["x"][::-1]
        if self.chance(0.3):
            arguments["topk_weight"] = arguments["topk_weight"].astype(self.problem.dtype)
        arguments["batch_invariant"] = self.chance(0.2)
        self.maybe_corrupt("topk_idx", experts, token_axis=0)

    def moe_block(self, arguments):
        problem = self.problem
        self.routing_options(arguments)
        # A negative factor could cancel the shared expert.
        arguments["routed_scaling_factor"] = abs(arguments["routed_scaling_factor"])
        arguments["batch_invariant"] = self.chance(0.2)
        if self.chance():
            arguments["gate_weight"] = arguments["gate_weight"].astype(problem.dtype)
        if self.chance(0.2):
            arguments["expert_map"] = self.rng.integers(
                -2, problem.experts, problem.experts, np.int32
            )
        if self.chance(0.7):
            shared = problem.but(experts=1, top_k=1, width=self.length(64), seed=problem.seed + 1)
            if self.chance(0.3):
                shared = shared.but(
                    quant_method="none", group_size=-1, activation=self.pick(*ACTIVATIONS)
                )
            arguments["shared"] = shared.arguments("moe_block")["experts"]
            if self.chance():
                arguments["shared_gate_weight"] = arguments["gate_weight"][:, :1].copy()

    def moe_expert_ffn(self, arguments):
        sums = arguments["tokens_expert_prefix_sum"]
        if self.chance(0.3):
            slots = np.diff(sums, prepend=0).max() + self.pick(0, 1, 9)
            arguments.update(low_latency_layout(arguments, slots))
        else:
            used = self.pick(sums[-1], self.rng.integers(sums[-1] + 1))
            arguments["tokens_expert_prefix_sum"] = sums.clip(0, used).astype(self.index_dtype())

    def moe_shared_expert(self, arguments):
        if self.chance():
            arguments["x"] = arguments["x"][None]

    def fused_expert_moe(self, arguments):
        arguments["norm_topk_prob"] = self.chance()
        if self.chance(0.3):
            arguments.update(group_moe=True, moe_topk=self.divisor(self.problem.experts, 64))


def test_random_cases(backend, seeds, monkeypatch):
    paths = backend.available_paths
    for seed in seeds:
        case = Case(seed, backend.on_gpu)
        path = case.pick(paths[0], *paths)
        monkeypatch.setenv(backend.path_variable, path)
        try:
            if case.corruption:
                verify_bad_indices(backend, case.op, case.arguments, *case.corruption)
            else:
                verify(backend, case.op, case.arguments)
        except (Exception, pytest.fail.Exception) as error:
            raise AssertionError(
                f"seed {seed}, {path}, {case.op} {case.problem}: {error}"
            ) from error
