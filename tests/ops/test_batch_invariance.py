"""With batch_invariant, a token has the same bits alone and anywhere in a batch of any size."""

import numpy as np
import pytest
from support.checks import assert_rows_close, assert_same_bits
from support.problems import BF16, FP16, FP32, QUANTIZED_FORMATS, Problem

from fastdeploy_moe import reference

CPU_BATCHES = (1, 1, 1, 2, 3, 4, 5, 8, 9, 16, 33, 64, 200)
GPU_BATCHES = (*CPU_BATCHES, 1, 1, 6, 7, 17, 32, 65, 128, 129, 512, 1000, 2048, 4096, 8191, 16384)
PER_TOKEN = ("x", "topk_idx", "topk_weight")
CHECKED_TOKENS = 4


def assert_invariant(backend, op, problem):
    batches = GPU_BATCHES if backend.on_gpu else CPU_BATCHES
    problem, rng = problem.but(tokens=max(batches)), np.random.default_rng(0)
    arguments = problem.views(op) | {"batch_invariant": True}
    if op == "moe_block":
        # Unlike the problem's own router, these round differently in each order of summing.
        gates = rng.standard_normal((problem.hidden, problem.experts + 1), FP32)
        gates *= problem.hidden**-0.5
        arguments |= {"gate_weight": gates[:, 1:], "renormalize": True}
        if problem.shared_width:
            arguments["shared_gate_weight"] = gates[:, :1]
    tensors = backend.tensors(arguments)
    (whole,) = backend.launch(op, tensors)

    first = {name: arguments[name][:CHECKED_TOKENS] for name in PER_TOKEN if name in arguments}
    expected = getattr(reference, op)(**arguments | first)
    assert_rows_close(backend.to_numpy(whole[:CHECKED_TOKENS]), expected)
    for tokens in batches:
        chosen = rng.permutation(problem.tokens)[:tokens]
        batch = {name: backend.take(tensors[name], chosen) for name in first}
        (output,) = backend.launch(op, tensors | batch)
        # The ends and a sample of a long batch, since copying it would take most of the time.
        rows = np.unique(np.r_[0, tokens - 1, rng.permutation(tokens)[:500]])
        actual, same = backend.arrays(
            [backend.take(output, rows), backend.take(whole, chosen[rows])]
        )
        try:
            assert_same_bits(actual, same)
        except AssertionError as error:
            raise AssertionError(f"in a batch of {tokens}: {error}") from None


@pytest.mark.parametrize(("op", "dtype"), [("moe_experts", FP16), ("moe_block", BF16)], ids=str)
@pytest.mark.parametrize(("quant_method", "group_size"), [("none", -1), *QUANTIZED_FORMATS])
def test_each_format(matrix_backend, op, dtype, quant_method, group_size):
    # On a GPU, wide enough for FP8 activations and for sums that are split among blocks.
    hidden, width = (2048, 512) if matrix_backend.on_gpu else (256, 128)
    problem = Problem(0, hidden, width, 6, 2, dtype, biases=True, shared_width=width // 2)
    assert_invariant(
        matrix_backend, op, problem.but(quant_method=quant_method, group_size=group_size)
    )


@pytest.mark.parametrize(
    "problem",
    [
        Problem(0, 512, 128, 8, 2, layout="nk", shared_width=128),
        Problem(0, 131, 37, 5, 3, activation="swigluoai", biases=True, shared_width=70),
        Problem(0, 131, 37, 5, 3, quant_method="block_wise_fp8"),
        Problem(0, 64, 2048, 3, 1, dtype=FP16, activation="relu2"),
        Problem(0, 4104, 8, 256, 8),
    ],
    ids=str,
)
def test_other_blocks(matrix_backend, problem):
    assert_invariant(matrix_backend, "moe_block", problem)


@pytest.mark.backends("paddle-cpu", "dlpack-cpu")
@pytest.mark.parametrize("quant_method", ["none", "weight_only_int8", "block_wise_fp8"])
def test_float32_whose_bits_show_every_rounding(matrix_backend, quant_method):
    problem = Problem(0, 320, 64, dtype=FP32, quant_method=quant_method, shared_width=64)
    assert_invariant(matrix_backend, "moe_block", problem)
