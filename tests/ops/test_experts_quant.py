"""Quantised weights, against the reference on the weights that they stand for."""

import numpy as np
import pytest
from support.checks import is_nan, verify
from support.problems import (
    FP8,
    FP16,
    FP32,
    QUANTIZED_FORMATS,
    ROUNDED_FORMATS,
    Problem,
    low_latency_layout,
)

from fastdeploy_moe import reference

PROBLEMS = [
    Problem(1, 512, 256, experts=8, top_k=4),
    Problem(8, 256, 128, experts=16, top_k=4, dtype=FP16, biases=True),
    Problem(33, 192, 320, activation="swigluoai", biases=True),
    Problem(2, 2048, 64),
    Problem(1, 8320, 64, experts=2),
    Problem(1, 64, 8320, experts=2),
    Problem(12, 64, 2048, experts=2),
    Problem(hidden=256, width=128, counts=(0, 7, 20, 60, 130, 260), biases=True),
    Problem(hidden=320, width=192, counts=(600, 200), dtype=FP16, activation="swigluoai"),
    Problem(64, 128, 128, experts=160, top_k=8),
]
each_format = pytest.mark.parametrize(("quant_method", "group_size"), QUANTIZED_FORMATS)


@each_format
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_moe_experts(matrix_backend, problem, quant_method, group_size):
    problem = problem.but(quant_method=quant_method, group_size=group_size)
    verify(matrix_backend, "moe_experts", problem.arguments("moe_experts"))


@each_format
@pytest.mark.parametrize("tokens", [3, 300])
def test_the_other_ops(matrix_backend, tokens, quant_method, group_size):
    problem = Problem(tokens, 256, 128, quant_method=quant_method, group_size=group_size)
    for op in ("moe_expert_ffn", "moe_shared_expert", "fused_expert_moe"):
        verify(matrix_backend, op, problem.arguments(op))
    padded = low_latency_layout(problem.arguments("moe_expert_ffn"), tokens)
    verify(matrix_backend, "moe_expert_ffn", padded)


@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize(("hidden", "width"), [(7, 5), (144, 80), (200, 72), (257, 131)])
def test_fp8_takes_any_size(matrix_backend, tokens, hidden, width):
    problem = Problem(tokens, hidden, width, quant_method="block_wise_fp8", biases=True)
    verify(matrix_backend, "moe_experts", problem.arguments("moe_experts"))


# Long enough for FP8 activations on Hopper.
LONG_FP8_PROBLEMS = [
    Problem(330, 1024, 256, experts=3, top_k=2),
    Problem(200, 1168, 448, experts=4, top_k=4, dtype=FP16, biases=True),
    Problem(170, 2048, 1536, experts=7, top_k=6, biases=True, skew=1),
    Problem(70, 2064, 6208, experts=2, top_k=2, dtype=FP16),
    Problem(hidden=1024, width=512, counts=(0, 1, 63, 64, 65, 128, 129, 192, 193, 300)),
    Problem(70, 1024, 512, experts=4, top_k=4, activation="swigluoai"),
]


@pytest.mark.parametrize("problem", LONG_FP8_PROBLEMS, ids=str)
def test_long_fp8_batches(matrix_backend, problem):
    arguments = problem.but(quant_method="block_wise_fp8").arguments("moe_experts")
    x = arguments["x"]
    x[0] *= 0
    x[1, :128] *= 2.0**-12
    arguments["topk_idx"][3] = -1
    verify(matrix_backend, "moe_experts", arguments)
    x[2, 5] = np.nan
    spoilt = is_nan(matrix_backend.call("moe_experts", arguments))
    assert spoilt[2].all()
    assert not np.delete(spoilt, 2, axis=0).any()


@pytest.mark.backends("dlpack-cuda", "paddle-gpu")
@pytest.mark.parametrize(("hidden", "width"), [(1024, 256), (4096, 448), (2048, 768), (1024, 1536)])
def test_fp8_activations_hold_when_one_expert_has_all_the_weight(backend, hidden, width):
    """Then no other expert averages the rounding out, and the worst rows are at their worst."""
    problem = Problem(4000, hidden, width, experts=2, quant_method="block_wise_fp8")
    arguments = problem.arguments("moe_experts")
    arguments["topk_weight"][:, 1] = 0
    verify(backend, "moe_experts", arguments)


def test_a_long_fp8_batch_through_the_ffn(matrix_backend):
    problem = Problem(hidden=1024, width=768, counts=(190, 20), quant_method="block_wise_fp8")
    verify(matrix_backend, "moe_expert_ffn", problem.arguments("moe_expert_ffn"))


@pytest.mark.parametrize("tokens", [4, 600])
def test_fp8_with_rows_of_very_different_sizes(matrix_backend, tokens):
    arguments = Problem(tokens, 256, 128, quant_method="block_wise_fp8").arguments("moe_experts")
    x = arguments["x"]
    x[:4] *= np.array([[0], [2.0**-12], [2.0**10], [1]], x.dtype)
    verify(matrix_backend, "moe_experts", arguments)


def test_every_fp8_number_is_read_right(matrix_backend):
    """Each expert's second matrix is one number throughout, and one token goes to each."""
    numbers = np.arange(256, dtype=np.uint8).view(FP8)
    numbers = numbers[~is_nan(numbers)]
    problem = Problem(
        hidden=128, width=64, counts=(1,) * len(numbers), quant_method="block_wise_fp8"
    )
    arguments = problem.arguments("moe_experts")
    arguments["down_proj_weight"][...] = numbers[:, None, None]
    arguments["down_proj_scale"][...] = 2.0**-8
    for name in ("x", "up_gate_proj_weight"):  # so that the sums cannot cancel
        arguments[name] = np.abs(arguments[name])
    verify(matrix_backend, "moe_experts", arguments)


@pytest.mark.parametrize("tokens", [1, 40, 300])
@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_fp8_with_scales_far_from_one(matrix_backend, tokens, factor):
    arguments = Problem(tokens, 256, 128, quant_method="block_wise_fp8").arguments("moe_experts")
    arguments["x"] = (arguments["x"].astype(FP32) / factor).astype(arguments["x"].dtype)
    for name in ("up_gate_proj_scale", "down_proj_scale"):
        arguments[name] *= factor
    verify(matrix_backend, "moe_experts", arguments)


@pytest.mark.backends("paddle-cpu", "dlpack-cpu")
@each_format
@pytest.mark.parametrize("tokens", [2, 70])
def test_float32_activations(matrix_backend, tokens, quant_method, group_size):
    problem = Problem(
        tokens, 192, 128, dtype=FP32, quant_method=quant_method, group_size=group_size
    )
    verify(matrix_backend, "moe_experts", problem.arguments("moe_experts"))


@pytest.mark.parametrize(("quant_method", "group_size"), ROUNDED_FORMATS)
def test_weights_made_by_quantising(backend, quant_method, group_size):
    arguments = Problem(hidden=256, width=128).arguments("moe_experts", quant_method=quant_method)
    for name in ("up_gate_proj", "down_proj"):
        weight = arguments[f"{name}_weight"]
        weight[1] = 0
        stored = reference.quantize(weight, quant_method, group_size)
        arguments[f"{name}_weight"], arguments[f"{name}_scale"] = stored
    verify(backend, "moe_experts", arguments)


def test_a_narrow_expert_stays_within_the_tolerance(matrix_backend):
    """Row 571 rests on few of its 64 terms, so rounding the dequantised weights costs it 1.03%."""
    problem = Problem(
        1023, 128, 64, experts=3, top_k=1, activation="swigluoai", skew=10, seed=17476
    )
    problem = problem.but(quant_method="weight_only_int4", group_size=64)
    verify(matrix_backend, "moe_expert_ffn", problem.arguments("moe_expert_ffn"))


@pytest.mark.parametrize(
    ("op", "problem"),
    [
        ("moe_expert_ffn", Problem(23, 2, 1, 24, 10, skew=10, seed=112330)),
        ("fused_expert_moe", Problem(500, 40, 32, 8, 3, biases=True, seed=125146)),
    ],
    ids=str,
)
def test_narrow_fp8_experts_stay_within_the_tolerance(matrix_backend, op, problem):
    """With weights rounded after scaling, a row of each is off by over 1%."""
    problem = problem.but(quant_method="block_wise_fp8", activation="swigluoai")
    verify(matrix_backend, op, problem.arguments(op))
