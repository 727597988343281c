"""An expert's output may be too large for float16, so long as its weighted sum is not."""

import numpy as np
import pytest
from support.checks import assert_rows_close
from support.problems import FP16, ROUNDED_FORMATS, Problem

from fastdeploy_moe import ExpertWeights, reference

EXPERT_OUTPUT = 98_304


def constant_experts(problem, bias):
    """For rows of ones the gate is 32 and up is 3, so every hidden value is 96."""
    experts, hidden, width = problem.experts, problem.hidden, problem.width
    matrices = {
        "up_gate_proj": np.full((experts, hidden, 2 * width), np.repeat([32, 3], width) / hidden),
        "down_proj": np.full((experts, width, hidden), (EXPERT_OUTPUT - bias) / (96 * width)),
    }
    fields = {"down_proj_bias": np.full((experts, hidden), bias, FP16) if bias else None}
    for name, matrix in matrices.items():
        stored = matrix.astype(FP16), None
        if problem.quant_method != "none":
            stored = reference.quantize(stored[0], problem.quant_method, problem.group_size)
        fields[f"{name}_weight"], fields[f"{name}_scale"] = stored
    return ExpertWeights(**fields, quant_method=problem.quant_method)


def assert_half_comes_out(backend, problem, bias):
    experts, x = constant_experts(problem, bias), np.ones((problem.tokens, problem.hidden), FP16)
    expected = reference.moe_shared_expert(x[:1], experts) / 2
    np.testing.assert_allclose(expected, EXPERT_OUTPUT / 2, rtol=0.002)  # scales are rounded
    for top_k in (1, 2):
        routed = problem.but(top_k=top_k).arguments("moe_experts")
        arguments = {
            "x": x,
            "topk_idx": routed["topk_idx"],
            "topk_weight": np.full_like(routed["topk_weight"], 0.5 / top_k),
            "up_gate_proj_weight": experts,
        }
        assert_rows_close(backend.call("moe_experts", arguments), expected.repeat(len(x), axis=0))


@pytest.mark.parametrize(("quant_method", "group_size"), [("none", -1), *ROUNDED_FORMATS])
@pytest.mark.parametrize("tokens", [1, 8, 400])
def test_half_of_98304(matrix_backend, tokens, quant_method, group_size):
    problem = Problem(tokens, 128, 128, 2, quant_method=quant_method, group_size=group_size)
    for bias in (0, 24_576, -24_576):
        assert_half_comes_out(matrix_backend, problem, bias)


@pytest.mark.backends("dlpack-cuda", "paddle-gpu")
@pytest.mark.parametrize("quant_method", ["none", "block_wise_fp8"])
@pytest.mark.parametrize("bias", [0, 24_576])
def test_half_of_98304_in_a_long_batch(matrix_backend, quant_method, bias):
    """Rows of one value are exact in FP8 too."""
    problem = Problem(900, 1024, 512, 2, quant_method=quant_method)
    assert_half_comes_out(matrix_backend, problem, bias)
