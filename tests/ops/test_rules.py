"""The rules that hold for every op.

`Backend.call` checks two more on each call of the suite: inputs stay as they were, and results
do not depend on what the allocator's memory held.
"""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backends import Shifted, as_tuple
from support.checks import assert_same_bits, is_nan, verify
from support.problems import MATRIX_OPS, OPS, QUANTIZED_FORMATS, Problem

import fastdeploy_moe

INDEX_OPS = [op for op in OPS if op not in MATRIX_OPS]
FORMATS = [("none", -1), *QUANTIZED_FORMATS[1::3], QUANTIZED_FORMATS[-1]]
each_op = pytest.mark.parametrize("op", OPS)


def array_names(arguments):
    return [name for name, value in arguments.items() if isinstance(value, np.ndarray)]


@each_op
def test_no_tokens(backend, op):
    verify(backend, op, Problem(tokens=0, biases=True).arguments(op))


@each_op
@pytest.mark.parametrize("batch", [(2, 3), (0, 3), (2, 0)])
def test_batch_and_sequence_axes(backend, op, batch):
    tokens = batch[0] * batch[1]
    arguments = Problem(tokens, top_k=1).arguments(op)
    for name in array_names(arguments):
        value = arguments[name]
        if value.ndim == 2 and len(value) == tokens:
            arguments[name] = value.reshape(*batch, value.shape[1])
    verify(backend, op, arguments)


@each_op
def test_positional_arguments(backend, op):
    arguments = Problem(biases=True).arguments(op)
    function = getattr(fastdeploy_moe, op)
    bound = inspect.signature(function).bind(**backend.tensors(arguments))
    bound.apply_defaults()
    outputs = backend.arrays(as_tuple(function(*bound.args, **bound.kwargs)))
    assert_same_bits(outputs, verify(backend, op, arguments))


@each_op
def test_strided_inputs(backend, op):
    arguments = Problem(biases=True).arguments(op)
    tensors = backend.tensors(arguments)
    in_place = {"gate_weight", "up_gate_proj_weight", "down_proj_weight"}
    for name in set(array_names(arguments)) - in_place:
        tensors[name] = backend.tensor(arguments[name].repeat(2, axis=-1))[..., ::2]
    assert_same_bits(backend.arrays(backend.launch(op, tensors)), verify(backend, op, arguments))


def verify_each_input_shifted(backend, op, arguments):
    for name in array_names(arguments):
        verify(backend, op, arguments | {name: arguments[name].view(Shifted)})


@pytest.mark.parametrize("op", INDEX_OPS)
@pytest.mark.parametrize("tokens", [3, 600])
def test_inputs_that_start_one_element_into_a_buffer(backend, op, tokens):
    problem = Problem(tokens, experts=128, top_k=8, biases=True)
    verify_each_input_shifted(backend, op, problem.arguments(op))


@pytest.mark.parametrize("tokens", [2, 200])
@pytest.mark.parametrize(("quant_method", "group_size"), FORMATS)
def test_matrices_that_start_one_element_into_a_buffer(
    matrix_backend, tokens, quant_method, group_size
):
    problem = Problem(tokens, 128, biases=True, quant_method=quant_method, group_size=group_size)
    arguments = problem.arguments("moe_experts")
    arguments["shared_output"] = arguments["x"]
    verify_each_input_shifted(matrix_backend, "moe_experts", arguments)
    verify_each_input_shifted(matrix_backend, "moe_expert_ffn", problem.arguments("moe_expert_ffn"))


@pytest.mark.parametrize("op", [*MATRIX_OPS[:3], "moe_expert_reduce"])
@pytest.mark.parametrize(
    "problem",
    [
        Problem(4),
        Problem(300, 72, 40),
        Problem(40, 45, 19, activation="swigluoai"),
        Problem(300, 128, 128, quant_method="block_wise_fp8"),
        Problem(4, quant_method="weight_only_int4"),
    ],
    ids=str,
)
def test_a_nan_reaches_its_own_token_and_no_other(matrix_backend, op, problem):
    arguments = problem.arguments(op)
    clean = matrix_backend.call(op, arguments)
    activations = next(iter(arguments.values()))
    row = arguments["permute_indices_per_token"][1, 2] if op == "moe_expert_reduce" else 2
    for value in (np.inf, np.nan):
        activations[row] = value
        output = matrix_backend.call(op, arguments)
        assert_same_bits(np.delete(output, 2, axis=0), np.delete(clean, 2, axis=0))
    assert is_nan(output[2]).all()


@each_op
@pytest.mark.parametrize(
    "problem",
    [Problem(2, 1024, 128, experts=8, top_k=8), Problem(700, 128, experts=16, top_k=8, skew=1)],
    ids=str,
)
def test_the_same_call_gives_the_same_bits(backend, op, problem):
    arguments = problem.arguments(op)
    expected = backend.call(op, arguments)
    tensors = backend.tensors(arguments)
    for outputs in [backend.launch(op, tensors) for _ in range(8)]:
        assert_same_bits(backend.arrays(outputs), expected)


def test_eight_threads_give_the_bits_of_serial_calls(backend):
    problems = [Problem(tokens, 128, experts=8, biases=True) for tokens in (1, 9, 300)]
    calls = [(op, backend.tensors(problem.arguments(op))) for op in OPS for problem in problems]
    serial = [backend.arrays(backend.launch(*call)) for call in calls]
    start = threading.Barrier(8, timeout=60)

    def work(seed):
        start.wait()
        for index in np.random.default_rng(seed).permutation(4 * len(calls)) % len(calls):
            assert_same_bits(backend.arrays(backend.launch(*calls[index])), serial[index])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("op", [op for op in OPS if op != "moe_align_block_size"])
def test_backward_raises(backend, op):
    tensors = backend.tensors(Problem().arguments(op))
    source = next(iter(tensors.values()))
    backend.require_gradient(source)
    output = backend.launch(op, tensors)[1 if op in ("moe_route", "moe_topk_select") else 0]
    # The second term gives the sum a gradient even if the op's share were dropped silently.
    loss = backend.as_float32(output).sum() + backend.as_float32(source).sum()
    with pytest.raises(Exception, match=r"(?i)inference"):
        loss.backward()


def test_an_unknown_kernel_path_is_refused(backend, monkeypatch):
    monkeypatch.setenv(backend.path_variable, "abacus")
    with pytest.raises(ValueError, match=f"{backend.path_variable}.*abacus"):
        backend.call("moe_experts", Problem().arguments("moe_experts"))
