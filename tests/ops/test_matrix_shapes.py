"""The matrix ops on every kernel path, at the sizes where kernels change tile or strategy."""

import pytest
from support.checks import verify
from support.problems import FP16, FP32, Problem, low_latency_layout

OAI = {"activation": "swigluoai", "biases": True}

SHORT_BATCHES = [
    *(Problem(tokens, 256, 128, experts=16, top_k=4) for tokens in (1, 2, 3, 8, 33)),
    *(Problem(tokens, 200, 72, experts=16, top_k=4, **OAI) for tokens in (1, 8)),
    *(Problem(tokens, 131, 37, experts=5, top_k=3, biases=True) for tokens in (1, 33)),
    Problem(1, 1024, 512, experts=8, top_k=8),
    Problem(2, 128, 64, experts=64, top_k=64, dtype=FP16),
    Problem(3, 64, 64, experts=4096, top_k=8),
]
ROWS_PER_EXPERT = [
    Problem(hidden=192, width=128, counts=(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0)),
    *(
        Problem(hidden=192, width=128, counts=(rows, rows - 3, 0, rows + 5))
        for rows in (20, 60, 130, 200, 260, 600)
    ),
    Problem(hidden=128, width=64, counts=(16, 17, 32, 33, 64, 65, 128, 129, 256, 257)),
    Problem(hidden=128, width=192, counts=(0, 7, 20, 60, 130, 200, 260, 600), **OAI),
    Problem(hidden=320, width=64, counts=(1, 0, 0, 900, 2), dtype=FP16, biases=True),
    Problem(hidden=64, width=64, counts=(*[0] * 70, 300, *[1] * 70)),
]
MANY_TILES = [
    Problem(64, 256, 128, experts=160, top_k=8),
    Problem(700, 128, 128, experts=300, top_k=8, skew=1, biases=True),
    Problem(1500, 320, 192, experts=48, top_k=6, skew=0.5),
    Problem(5000, 128, 64, experts=8, top_k=8),
    Problem(20000, 64, 64, experts=32, top_k=2, skew=1),
    Problem(65536, 8, 8, experts=4, top_k=2),
    Problem(3000, 264, 136, experts=16, top_k=8, skew=2, **OAI),
    Problem(4500, 72, 200, experts=16, top_k=8, dtype=FP16, activation="relu2", layout="nk"),
]
TAILS = [
    Problem(tokens, hidden, width, **options)
    for hidden, width, options in [
        (1, 1, {}),
        (7, 5, OAI),
        (46, 24, {}),
        (64, 224, {"dtype": FP16, **OAI}),
        (72, 40, {"biases": True}),
        (264, 136, {}),
        (129, 64, {}),
        (64, 65, {"dtype": FP16}),
        (257, 191, OAI),
    ]
    for tokens in (4, 300)
]
LONG_AXES = [
    Problem(tokens, hidden, width, experts=3, biases=True)
    for hidden, width in [(2048, 64), (4104, 24), (64, 2048), (40, 4104), (2051, 33)]
    for tokens in (1, 12, 220)
]
# One row is larger than any cache or shared memory that a kernel might want to keep it in.
HUGE_AXES = [
    Problem(tokens, hidden, width, experts=1, top_k=1)
    for hidden, width in [(131072, 8), (8, 131072)]
    for tokens in (1, 17)
]
PROBLEMS = SHORT_BATCHES + ROWS_PER_EXPERT + MANY_TILES + TAILS + LONG_AXES + HUGE_AXES


@pytest.mark.parametrize("op", ["moe_experts", "moe_expert_ffn"])
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_routed_experts(matrix_backend, op, problem):
    verify(matrix_backend, op, problem.arguments(op))


@pytest.mark.parametrize("problem", ROWS_PER_EXPERT + TAILS[2:10], ids=str)
def test_low_latency_layout(matrix_backend, problem):
    arguments = problem.arguments("moe_expert_ffn")
    slots = max(problem.counts) if problem.counts else problem.tokens + 3
    verify(matrix_backend, "moe_expert_ffn", low_latency_layout(arguments, slots))


@pytest.mark.parametrize("problem", TAILS + LONG_AXES[:3] + [Problem(1, 512, 1024)], ids=str)
def test_shared_expert(matrix_backend, problem):
    verify(matrix_backend, "moe_shared_expert", problem.arguments("moe_shared_expert"))


@pytest.mark.backends("paddle-cpu", "dlpack-cpu")
@pytest.mark.parametrize("op", ["moe_experts", "moe_expert_ffn"])
@pytest.mark.parametrize("problem", SHORT_BATCHES[:9] + TAILS + LONG_AXES[:3], ids=str)
def test_float32(matrix_backend, op, problem):
    verify(matrix_backend, op, problem.but(dtype=FP32).arguments(op))
