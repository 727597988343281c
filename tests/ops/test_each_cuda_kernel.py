"""One small call for each CUDA kernel: short enough to run under compute-sanitizer."""

import pytest
from support.checks import verify
from support.problems import FP16, FP32, KERNEL_FORMATS, Problem, floats

pytestmark = pytest.mark.backends("dlpack-cuda", "paddle-gpu")

LAYERS = [
    *(
        Problem(tokens, 320, 192, quant_method=method, group_size=group, biases=True)
        for method, group in KERNEL_FORMATS
        for tokens in (1, 60, 300)
    ),
    *(Problem(tokens, 133, 67, activation="swigluoai", dtype=FP16) for tokens in (1, 300)),
    Problem(1, 320, 1536, experts=6, top_k=6, quant_method="weight_only_int8"),
    Problem(300, 133, 67, quant_method="block_wise_fp8"),
    Problem(200, 1152, 576, experts=3, top_k=2, quant_method="block_wise_fp8"),
    Problem(1100, 64, 64, experts=16, top_k=8),
    Problem(1100, 64, 64, top_k=4, quant_method="block_wise_fp8"),
]
BATCHES = [
    Problem(3, 64, experts=8),
    Problem(70, 7, experts=60, top_k=9, biases=True),
    Problem(40, 64, experts=256, top_k=4, dtype=FP32),
    Problem(1100, 16, experts=128, top_k=8),
    Problem(9, 16, experts=2000, top_k=40),
    *(Problem(3, 8, experts=experts, dtype=FP32) for experts in (512, 1024)),
    Problem(3, 8, experts=8, top_k=8, dtype=FP32),
    Problem(3, 8, dtype=FP32, biases=True),
]


@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_the_fused_layer(matrix_backend, problem):
    verify(matrix_backend, "moe_experts", problem.arguments("moe_experts"))


@pytest.mark.parametrize("problem", [Problem(1), Problem(200), Problem(200, 133, 67)], ids=str)
def test_the_ffn(matrix_backend, problem):
    verify(matrix_backend, "moe_expert_ffn", problem.arguments("moe_expert_ffn"))


@pytest.mark.parametrize(
    "problem", [Problem(1, 2304), Problem(2, 320), Problem(70, 133, experts=5)], ids=str
)
def test_the_layer_with_its_router(matrix_backend, problem):
    verify(matrix_backend, "fused_expert_moe", problem.arguments("fused_expert_moe"))


@pytest.mark.parametrize("op", ["moe_expert_dispatch", "moe_expert_reduce", "moe_align_block_size"])
@pytest.mark.parametrize("problem", BATCHES, ids=str)
def test_the_ops_without_matrices(backend, op, problem):
    verify(backend, op, problem.arguments(op))


@pytest.mark.parametrize("copy_as", ["w16a16", "w4a8", "w4afp8"])
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize("hidden", [7, 16])
@pytest.mark.parametrize("tokens", [3, 300])
def test_each_way_to_copy_rows(backend, tokens, hidden, dtype, copy_as):
    problem = Problem(tokens, hidden, dtype=dtype)
    scale = None if copy_as == "w16a16" else floats([0.5] * problem.experts)
    arguments = problem.arguments(
        "moe_expert_dispatch", moe_quant_type=copy_as, w4a8_in_scale=scale
    )
    verify(backend, "moe_expert_dispatch", arguments)
    verify(backend, "moe_expert_reduce", problem.arguments("moe_expert_reduce"))
