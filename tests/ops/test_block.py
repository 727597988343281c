"""moe_block: the router, the routing, the routed experts and the shared one, as one op."""

import dataclasses

import numpy as np
import pytest
from support.backends import Shifted
from support.checks import assert_rows_close, assert_same_bits, is_nan, verify, verify_bad_indices
from support.problems import BF16, FP16, FP32, KERNEL_FORMATS, Problem, floats, ints

from fastdeploy_moe import Activation, reference
from fastdeploy_moe.testing.weights import map_arrays

OP = "moe_block"
each_batch = pytest.mark.parametrize("tokens", [1, 4, 40, 300])
each_format = pytest.mark.parametrize(("quant_method", "group_size"), KERNEL_FORMATS)

GROUPS = {"n_group": 4, "topk_group": 2}
CORRECTION = {"correction_bias": floats(np.sin(np.arange(24)) / 8)}
ROUTINGS = {
    "renormalised": {"renormalize": True},
    "scaled": {"routed_scaling_factor": 2.5},
    "corrected": CORRECTION,
    "raw": {"scoring": "none"},
    "sigmoid": {"scoring": "sigmoid"},
    "sqrt_softplus": {"scoring": "sqrt_softplus", "renormalize": True} | CORRECTION,
    "best of a group": {"group_score": "max"} | GROUPS,
    "two best of a group": {"scoring": "sigmoid", "renormalize": True} | GROUPS | CORRECTION,
    "group_moe": {"group_moe": True},
}


def shared_gate(problem, dtype=FP32):
    return (np.cos(np.arange(problem.hidden))[:, None] * problem.hidden**-0.5).astype(dtype)


@pytest.mark.parametrize(
    "problem",
    [
        *(Problem(tokens, 256, 128, 16, 4, shared_width=256) for tokens in (0, 1, 2, 3, 5, 16, 33)),
        *(Problem(tokens, 131, 37, 5, 3, biases=True, shared_width=70) for tokens in (1, 9, 300)),
        *(Problem(tokens, 192, 64, layout="nk", shared_width=64) for tokens in (1, 9, 300)),
        *(Problem(tokens, 1024, 64, 128, 8, dtype=FP16) for tokens in (1, 4, 64)),
        Problem(1, 7168, 8, 256, 8, shared_width=8),
        Problem(2, 64, 64, 4096, 64),
        Problem(2, 1, 1, 1, 1, shared_width=1),
        Problem(2500, 128, 64, 8, 2, biases=True, shared_width=192),
    ],
    ids=str,
)
def test_sizes(matrix_backend, problem):
    verify(matrix_backend, OP, problem.arguments(OP))


@each_batch
@pytest.mark.parametrize("routing", ROUTINGS)
def test_each_routing(backend, tokens, routing):
    problem = Problem(tokens, 128, experts=24, top_k=4, biases=True, shared_width=64)
    verify(backend, OP, problem.arguments(OP, **ROUTINGS[routing]))


@each_batch
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("hidden", "experts"), [(512, 64), (131, 5)])
def test_a_router_in_16_bits_or_transposed(matrix_backend, tokens, hidden, experts, dtype):
    """The logits need more than 16 bits, and are exact in float32."""
    arguments = Problem(tokens, hidden, 32, experts, dtype=dtype, biases=True).arguments(OP)
    gate, expected = arguments["gate_weight"], reference.moe_block(**arguments)
    tensors = matrix_backend.tensors(arguments)
    views = [matrix_backend.tensor(gate.T.astype(each, order="C")).T for each in (FP32, dtype)]
    for given in (matrix_backend.tensor(gate.astype(dtype)), *views):
        (output,) = matrix_backend.arrays(
            matrix_backend.launch(OP, tensors | {"gate_weight": given})
        )
        assert_rows_close(output, expected)


@each_batch
@pytest.mark.parametrize("gate_dtype", [FP32, BF16], ids=str)
def test_logits_are_float32(backend, tokens, gate_dtype):
    gate = np.zeros((64, 2), gate_dtype)
    gate[0], gate[1, 1] = 7, 2.0**-13
    arguments = Problem(tokens, experts=2, top_k=1).arguments(OP, gate_weight=gate)
    arguments["x"][:, :2] = 1
    verify(backend, OP, arguments)


@each_batch
@each_format
def test_each_format(matrix_backend, tokens, quant_method, group_size):
    problem = Problem(tokens, 256, 128, biases=True, shared_width=192)
    problem = problem.but(quant_method=quant_method, group_size=group_size)
    verify(matrix_backend, OP, problem.arguments(OP))


@pytest.mark.parametrize("tokens", [1, 9, 200])
@pytest.mark.parametrize(
    ("routed", "shared"),
    [
        ({"quant_method": "weight_only_int4", "group_size": 64}, {}),
        ({"quant_method": "block_wise_fp8"}, {"width": 200, "layout": "nk"}),
        ({}, {"quant_method": "weight_only_int8", "width": 320}),
        (
            {"quant_method": "weight_only_int8"},
            {"quant_method": "weight_only_int8", "group_size": 64},
        ),
        ({}, {"activation": "relu2"}),
        ({"activation": "swiglu_limit"}, {"activation": Activation("swiglu_limit", limit=1)}),
        ({"activation": "swigluoai"}, {"activation": "geglu", "width": 37}),
        ({"layout": "nk"}, {}),
        ({}, {"biases": True}),
        ({"biases": True}, {}),
    ],
    ids=str,
)
def test_a_shared_expert_that_is_unlike_the_others(matrix_backend, tokens, routed, shared):
    problem = Problem(tokens, 128, 128)
    expert = problem.but(experts=1, top_k=1, seed=1, **shared).arguments(OP)["experts"]
    verify(matrix_backend, OP, problem.but(**routed).arguments(OP, shared=expert))


@each_batch
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("hidden", [256, 45])
def test_the_shared_experts_gate(matrix_backend, tokens, hidden, dtype):
    problem = Problem(tokens, hidden, shared_width=96)
    arguments = problem.arguments(OP, shared_gate_weight=shared_gate(problem, dtype))
    verify(matrix_backend, OP, arguments | {"renormalize": True, "routed_scaling_factor": 2.5})


@each_batch
@pytest.mark.parametrize("shared_width", [0, 64])
@pytest.mark.parametrize("expert_map", [[3, -1, 0, 0, -5, 2, 1], [-1] * 7], ids=["some", "none"])
def test_expert_map(matrix_backend, tokens, shared_width, expert_map):
    problem = Problem(tokens, experts=7, biases=True, shared_width=shared_width)
    local = problem.but(experts=4).arguments(OP)["experts"]
    arguments = problem.arguments(OP, experts=local, expert_map=ints(expert_map), renormalize=True)
    verify(matrix_backend, OP, arguments)


@each_batch
def test_a_map_entry_that_is_too_large(backend, tokens):
    arguments = Problem(tokens, top_k=4).arguments(OP)
    corrupted = {"expert_map": ints([0, 1, 4, 3])}
    verify_bad_indices(backend, OP, arguments, corrupted, np.arange(tokens))


@pytest.mark.backends("paddle-cpu", "dlpack-cpu")
def test_float32(matrix_backend):
    problem = Problem(20, 72, 40, dtype=FP32, biases=True, shared_width=50)
    verify(matrix_backend, OP, problem.arguments(OP, shared_gate_weight=shared_gate(problem)))


@pytest.mark.backends("dlpack-cuda", "paddle-gpu")
@each_format
@pytest.mark.parametrize("tokens", [1, 4, 900])
def test_wide_rows(matrix_backend, tokens, quant_method, group_size):
    problem = Problem(tokens, 2048, 512, 6, 3, shared_width=1024)
    problem = problem.but(quant_method=quant_method, group_size=group_size)
    verify(matrix_backend, OP, problem.arguments(OP, shared_gate_weight=shared_gate(problem)))


@pytest.mark.parametrize("batch", [(2, 3), (0, 3), (2, 0)])
def test_batch_and_sequence_axes(backend, batch):
    arguments = Problem(batch[0] * batch[1], shared_width=64).arguments(OP)
    verify(backend, OP, arguments | {"x": arguments["x"].reshape(*batch, 64)})


@pytest.mark.parametrize("tokens", [1, 200])
def test_inputs_that_start_one_element_into_a_buffer(matrix_backend, tokens):
    problem = Problem(tokens, 128, experts=24, biases=True, shared_width=64)
    arguments = problem.arguments(OP, shared_gate_weight=shared_gate(problem), **CORRECTION)
    for name, value in arguments.items():
        shifted = map_arrays(lambda array: array.view(Shifted), value)
        verify(matrix_backend, OP, arguments | {name: shifted})


@pytest.mark.parametrize("tokens", [3, 300])
def test_a_nan_reaches_its_own_token_and_no_other(matrix_backend, tokens):
    problem = Problem(tokens, top_k=4, shared_width=64)
    arguments = problem.arguments(OP, shared_gate_weight=shared_gate(problem))
    clean = matrix_backend.call(OP, arguments)
    arguments["x"][2, 5] = np.nan
    output = matrix_backend.call(OP, arguments)
    assert is_nan(output[2]).all()
    assert_same_bits(np.delete(output, 2, axis=0), np.delete(clean, 2, axis=0))


@each_batch
def test_the_same_call_gives_the_same_bits(backend, tokens):
    arguments = Problem(tokens, 1024, 128, 16, 8, shared_width=256).arguments(OP)
    expected, tensors = backend.call(OP, arguments), backend.tensors(arguments)
    for outputs in [backend.launch(OP, tensors) for _ in range(8)]:
        assert_same_bits(backend.arrays(outputs), expected)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", lambda x: x[:, 1:], ValueError, "gate_weight.*127"),
        ("gate_weight", lambda gate: gate[:, 1:], ValueError, "gate_weight.*6 experts.*5"),
        ("gate_weight", np.transpose, ValueError, r"gate_weight.*\[6, 128\]"),
        ("gate_weight", lambda gate: gate.astype(FP16), TypeError, "gate_weight.* float16"),
        ("gate_bias", np.zeros(5, FP32), ValueError, r"gate_bias.*\[6\].*\[5\]"),
        ("gate_bias", np.zeros(6, BF16), TypeError, "gate_bias.*bfloat16"),
        ("correction_bias", np.zeros(5, FP32), ValueError, r"correction_bias.*\[6\].*\[5\]"),
        ("top_k", 7, ValueError, "top_k.*6.*7"),
        ("top_k", 2.0, TypeError, "top_k"),
        ("scoring", "softplus", ValueError, "scoring.*sqrt_softplus.*'softplus'"),
        ("group_score", "sum", ValueError, "group_score.*'sum'"),
        ("n_group", 4, ValueError, "n_group.*4"),
        ("expert_map", ints([0] * 7), ValueError, "7 experts of expert_map.*6"),
        ("experts", None, TypeError, "experts must be an ExpertWeights"),
        ("shared", lambda e: e.down_proj_weight, TypeError, "shared must be an ExpertWeights"),
        ("shared", None, ValueError, "shared_gate_weight.*shared is None"),
        ("shared", Problem(1, 128).arguments(OP)["experts"], ValueError, "shared_.*one expert"),
        ("shared", Problem(1, 64, 32, 1, 1).arguments(OP)["experts"], ValueError, "shared_.*128"),
        ("shared", {"down_proj_weight": None}, TypeError, "shared.*None"),
        ("shared", {"down_proj_weight": np.zeros((1, 32, 128), FP16)}, TypeError, "shared_down"),
        ("shared", {"activation": "gelu"}, ValueError, "activation.*'gelu'"),
        ("shared_gate_weight", np.zeros((128, 2), FP32), ValueError, r"shared_gate.*\[H, 1\]"),
        ("shared_gate_weight", np.zeros((128, 1), FP16), TypeError, "shared_gate.* float16"),
        ("batch_invariant", "yes", TypeError, "batch_invariant"),
    ],
)
def test_mistakes(backend, name, value, error, message):
    """`value` replaces the argument, is a function of it, or replaces some of its fields."""
    problem = Problem(5, 128, 192, experts=6, shared_width=32)
    arguments = problem.arguments(OP, shared_gate_weight=shared_gate(problem))
    if isinstance(value, dict):
        value = dataclasses.replace(arguments[name], **value)
    with pytest.raises(error, match=message):
        backend.call(OP, arguments | {name: value(arguments[name]) if callable(value) else value})
