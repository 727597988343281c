"""Every formula in every gate layout, through each kernel's epilogue."""

import numpy as np
import pytest
from support.checks import verify
from support.problems import ACTIVATIONS, FP16, FP32, KERNEL_FORMATS, MATRIX_OPS, Problem

from fastdeploy_moe import Activation, reference
from fastdeploy_moe.activations import FORMULAS

each_activation = pytest.mark.parametrize(
    "activation", ACTIVATIONS, ids=lambda activation: f"{activation.name}-{activation.layout}"
)


@each_activation
@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 256, 128, biases=True),
        Problem(20, 131, 37, dtype=FP16, layout="nk"),
        Problem(300, 72, 200, biases=True),
    ],
    ids=str,
)
def test_each_op(matrix_backend, problem, activation):
    for op in MATRIX_OPS[:3]:
        verify(matrix_backend, op, problem.but(activation=activation).arguments(op))


@each_activation
@pytest.mark.parametrize("tokens", [1, 150])
def test_each_format(matrix_backend, tokens, activation):
    """Each format and layout pairs the gate's columns with the up columns in its own way."""
    problem = Problem(tokens, 128, 192, experts=2, activation=activation, biases=True)
    others = [{"quant_method": method, "group_size": group} for method, group in KERNEL_FORMATS[1:]]
    for options in ({"layout": "nk"}, *others):
        verify(matrix_backend, "moe_experts", problem.but(**options).arguments("moe_experts"))


@pytest.mark.backends("dlpack-cuda", "paddle-gpu")
@each_activation
@pytest.mark.parametrize("quant_method", ["none", "block_wise_fp8"])
def test_long_batches(matrix_backend, quant_method, activation):
    problem = Problem(600, 1024, 448, experts=3, activation=activation, quant_method=quant_method)
    verify(matrix_backend, "moe_experts", problem.but(biases=True).arguments("moe_experts"))


@pytest.mark.backends("paddle-cpu", "dlpack-cpu")
@each_activation
def test_float32(matrix_backend, activation):
    problem = Problem(20, 72, 40, dtype=FP32, activation=activation)
    verify(matrix_backend, "moe_experts", problem.arguments("moe_experts"))


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("tokens", [1, 150])
def test_a_name_stands_for_the_defaults(matrix_backend, tokens, name):
    verify(matrix_backend, "moe_experts", Problem(tokens, activation=name).arguments("moe_experts"))


@each_activation
@pytest.mark.parametrize("tokens", [2, 150])
def test_huge_values_give_no_nan(matrix_backend, tokens, activation):
    """An exponential of these overflows."""
    arguments = Problem(tokens, activation=activation).arguments("moe_experts")
    arguments["x"] *= arguments["x"].dtype.type(256)
    verify(matrix_backend, "moe_experts", arguments)


@each_activation
def test_these_problems_show_a_parameter_that_is_ignored(activation):
    arguments = Problem(20, activation=activation).arguments("moe_experts")
    expected = reference.moe_experts(**arguments)
    defaults = FORMULAS[activation.name].parameters
    others = [Activation(**activation.keywords | {key: defaults[key]}) for key in defaults]
    others += [a for a in ACTIVATIONS if a.name == activation.name and a != activation]
    for other in others:
        output = reference.moe_experts(**arguments | {"activation": other})
        assert np.median(reference.row_errors(output, expected)) > 0.05
