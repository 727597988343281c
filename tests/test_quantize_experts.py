"""quantize_experts, on the tensors of each framework."""

import dataclasses

import numpy as np
import pytest
from support.checks import assert_rows_close, assert_same_bits
from support.problems import BF16, FP16, FP32, Problem

from fastdeploy_moe import ExpertWeights, moe_experts, quantize_experts, reference
from fastdeploy_moe.testing.weights import fields_of, map_arrays


def problem_of(**options):
    arguments = Problem(9, 160, 96, biases=True, **options).arguments("moe_block")
    routed = Problem(9, 160, 96, **options).arguments("moe_experts")
    return [routed[name] for name in ("x", "topk_idx", "topk_weight")], arguments["experts"]


@pytest.mark.parametrize(
    ("layout", "dtype"), [("kn", BF16), ("nk", BF16), ("transposed", FP16)], ids=str
)
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"quant_method": "weight_only_int4"}, 0.25),
        ({"quant_method": "weight_only_int4", "zero_points": True}, 0.25),
        ({"quant_method": "mxfp4"}, 0.35),
        ({"quant_method": "nvfp4"}, 0.25),
        ({"quant_method": "weight_only_fp8"}, 0.08),
    ],
    ids=str,
)
def test_tensors_become_tensors_that_the_ops_take(backend, layout, dtype, options, tolerance):
    inputs, plain = problem_of(layout=layout, dtype=dtype, activation="geglu")
    given = map_arrays(backend.tensor, plain)
    quantized, expected = quantize_experts(given, **options), quantize_experts(plain, **options)
    assert quantized.down_proj_bias is given.down_proj_bias
    for name, value in fields_of(expected).items():
        if isinstance(value, np.ndarray):
            assert_same_bits(backend.to_numpy(getattr(quantized, name)), value)
    output = backend.to_numpy(moe_experts(*map(backend.tensor, inputs), quantized))
    assert_rows_close(output, reference.moe_experts(*inputs, expected))
    assert_rows_close(output, reference.moe_experts(*inputs, plain), tolerance)


def test_refusals():
    _, plain = problem_of(dtype=FP32)
    broken = plain.down_proj_weight.copy()
    broken[2, 0, 0] = np.inf
    for experts, method, error, words in [
        (plain.down_proj_weight, "mxfp4", TypeError, "must be an ExpertWeights"),
        (ExpertWeights([1.0], [1.0]), "mxfp4", TypeError, "must be a tensor"),
        (plain, "none", ValueError, "cannot be quantised"),
        (plain, "weight_only_int8", ValueError, "multiple of 64, but it is 160"),
        (quantize_experts(plain, "mxfp4"), "nvfp4", ValueError, "already quantised"),
        (dataclasses.replace(plain, down_proj_weight=broken), "mxfp4", ValueError, "expert 2"),
        (dataclasses.replace(plain, down_proj_weight=broken[0]), "mxfp4", ValueError, "stack"),
    ]:
        with pytest.raises(error, match=words):
            quantize_experts(experts, method)
