"""moe_expert_reduce."""

import numpy as np
import pytest
from support.checks import verify, verify_bad_indices
from support.problems import BF16, FP16, FP32, Problem, floats, ints

OP = "moe_expert_reduce"


def one_token(rows, weights, **options):
    slots = np.arange(len(weights), dtype=np.int32)
    return {
        "ffn_out": np.array(rows, BF16)[:, None].repeat(8, axis=1),
        "top_k_weight": floats([weights]),
        "permute_indices_per_token": slots[:, None],
        "top_k_indices": slots[None],
    } | options


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("hidden", [1, 7, 46, 64, 1024, 2880, 7169])
def test_any_row_length(backend, dtype, hidden):
    for tokens, biases in ((1, True), (37, False)):
        problem = Problem(tokens, hidden, experts=8, top_k=3, dtype=dtype, biases=biases)
        verify(backend, OP, problem.arguments(OP))


@pytest.mark.parametrize(
    ("tokens", "top_k"), [(3, 1), (3, 8), (3, 9), (3, 33), (3, 64), (513, 6), (4097, 8), (70000, 2)]
)
def test_any_number_of_slots(backend, tokens, top_k):
    problem = Problem(tokens, 40, experts=top_k + 1, top_k=top_k, biases=True)
    verify(backend, OP, problem.arguments(OP))


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_options_with_skipped_slots(backend, biases, renormalize, index_dtype):
    arguments = Problem(tokens=9, top_k=3, biases=biases).arguments(
        OP, norm_topk_prob=renormalize, routed_scaling_factor=-2.5
    )
    rows, ids = arguments["permute_indices_per_token"], arguments["top_k_indices"]
    arguments["ffn_out"][[rows[0, 1], rows[2, 2], *rows[:, 4]]] = np.nan
    arguments["top_k_weight"][1, 0] = np.nan
    ids[1, 0], rows[2, 2], ids[4] = -1, -7, -1
    arguments["permute_indices_per_token"] = rows.astype(index_dtype)
    arguments["top_k_indices"] = ids.astype(index_dtype)
    assert not verify(backend, OP, arguments)[4].any()


def test_the_sum_is_float32_and_rounded_once(backend):
    for _ in range(100):
        assert (backend.call(OP, one_token([256, 1, 1], [1, 1, 1])) == 258).all()


def test_the_bias_is_weighted(backend):
    bias = np.array([1, 3], BF16)[:, None, None].repeat(8, axis=2)
    assert (verify(backend, OP, one_token([0, 0], [0.75, 0.25], down_proj_bias=bias)) == 1.5).all()


def test_zero_weights_renormalise_to_zero(backend):
    assert not verify(backend, OP, one_token([1, 2], [0, 0], norm_topk_prob=True)).any()


def test_rows_may_be_shared_or_unused(backend):
    arguments = Problem(tokens=3).arguments(OP, permute_indices_per_token=ints([[5, 5, 0]] * 2))
    arguments["ffn_out"][1:5] = np.nan
    verify(backend, OP, arguments)


@pytest.mark.parametrize("at_least", [0, 2**31 - 1, 2**32 + 1])
@pytest.mark.parametrize(
    ("name", "position", "limit"),
    [("permute_indices_per_token", (1, 3), 10), ("top_k_indices", (3, 1), 4)],
)
def test_an_index_that_is_too_large(backend, name, position, limit, at_least):
    arguments = Problem(biases=True).arguments(OP)
    indices = arguments[name].astype(np.int64)
    indices[position] = max(limit, at_least)
    verify_bad_indices(backend, OP, arguments, {name: indices}, [3])
