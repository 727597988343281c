"""Unquantised weights as [E,N,K], as transposed views, and with one projection in each layout."""

import pytest
from support.backends import Shifted
from support.checks import verify
from support.problems import FP16, FP32, LAYOUTS, MATRIX_OPS, Problem, low_latency_layout

from fastdeploy_moe.testing.weights import map_arrays

OAI = {"activation": "swigluoai", "biases": True}
OTHER_LAYOUTS = [layout for layout in LAYOUTS if layout != "kn"]
# Each kernel, on sizes that are aligned and that are not. Where K = N, only values tell the layout.
PROBLEMS = [
    Problem(1, 512, 256, experts=8, top_k=4),
    Problem(3, 131, 37, **OAI),
    Problem(9, 128, 64, dtype=FP16),
    Problem(40, 128, 128, biases=True),
    Problem(300, 200, 72, **OAI),
    Problem(300, 129, 65, dtype=FP16),
    Problem(1100, 192, 128, experts=8, top_k=4),
]
# Where kernels change tile or strategy.
MORE_PROBLEMS = [
    *(Problem(tokens, 256, 128, experts=16, top_k=4) for tokens in (2, 4, 8, 33)),
    *(Problem(tokens, 1024, 512, experts=8, top_k=8, **OAI) for tokens in (1, 3)),
    Problem(hidden=192, width=128, counts=(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0)),
    Problem(hidden=128, width=64, counts=(16, 17, 32, 33, 64, 65, 128, 129, 256, 257)),
    Problem(hidden=128, width=192, counts=(0, 7, 20, 60, 130, 200, 260, 600), **OAI),
    Problem(5000, 128, 64, experts=8, top_k=2, dtype=FP16),
    *(
        Problem(tokens, hidden, width, experts=3, biases=True)
        for hidden, width in [(1, 1), (7, 5), (46, 24), (264, 136), (4104, 24), (40, 4104)]
        for tokens in (1, 220)
    ),
]


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_each_layout(matrix_backend, problem, layout):
    for op in MATRIX_OPS[:3]:
        verify(matrix_backend, op, problem.but(layout=layout).arguments(op))


@pytest.mark.parametrize("problem", MORE_PROBLEMS, ids=str)
def test_nk_at_every_tile(matrix_backend, problem):
    verify(matrix_backend, "moe_experts", problem.but(layout="nk").arguments("moe_experts"))


@pytest.mark.parametrize("tokens", [3, 200])
def test_nk_in_the_low_latency_layout(matrix_backend, tokens):
    arguments = Problem(tokens, 192, layout="nk", biases=True).arguments("moe_expert_ffn")
    verify(matrix_backend, "moe_expert_ffn", low_latency_layout(arguments, tokens + 3))


@pytest.mark.parametrize("tokens", [2, 200])
def test_nk_that_starts_one_element_into_a_buffer(matrix_backend, tokens):
    arguments = Problem(tokens, 192, layout="nk", biases=True).arguments("moe_experts")
    verify(matrix_backend, "moe_experts", map_arrays(lambda array: array.view(Shifted), arguments))


@pytest.mark.backends("paddle-cpu", "dlpack-cpu")
@pytest.mark.parametrize("problem", PROBLEMS[:5], ids=str)
def test_nk_in_float32(matrix_backend, problem):
    arguments = problem.but(layout="nk", dtype=FP32).arguments("moe_experts")
    verify(matrix_backend, "moe_experts", arguments)


@pytest.mark.parametrize("op", MATRIX_OPS)
@pytest.mark.parametrize("name", ["up_gate_proj_weight", "down_proj_weight"])
def test_any_other_stride_is_refused_rather_than_copied(backend, op, name):
    arguments = Problem().arguments(op)
    strided = backend.tensor(arguments[name].repeat(2, axis=-1))[..., ::2]
    with pytest.raises(ValueError, match=f"{name} must be contiguous"):
        backend.launch(op, backend.tensors(arguments) | {name: strided})
