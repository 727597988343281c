"""Tensors of more than 2^31 elements, made on the device and checked on sampled rows."""

import numpy as np
import pytest
from support.checks import assert_matches_reference, assert_rows_close, assert_same_bits
from support.problems import Problem, ints

from fastdeploy_moe import reference
from fastdeploy_moe.reference.sorting import permute

pytestmark = pytest.mark.large

DISTINCT_ROWS = 61


def repeated_rows(backend, rows, count):
    return backend.take(backend.tensor(rows), np.arange(count) % len(rows))


def sample_of(count):
    """The first rows, the last, and some of those between."""
    return np.r_[:8, np.linspace(8, count - 17, 40).astype(int), count - 16 : count]


def sampled(backend, tensor):
    return backend.to_numpy(backend.take(tensor, sample_of(tensor.shape[0])))


def test_dispatch_and_reduce_past_2_to_the_31_elements(backend):
    tokens, top_k, op = 32769, 8, "moe_expert_dispatch"
    x = Problem(DISTINCT_ROWS, 8192).arguments(op)["input"]
    tensors = backend.tensors(Problem(tokens, 1, experts=16, top_k=top_k).arguments(op))
    tensors["input"] = repeated_rows(backend, x, tokens)
    rows, _, row_of_slot, weights, ids, _ = backend.launch(op, tensors)

    token_of_row, _, expected_map, _ = permute(
        np.arange(tokens)[:, None], backend.to_numpy(ids), 16
    )
    assert_same_bits(backend.to_numpy(row_of_slot), expected_map)
    sources = token_of_row[sample_of(tokens * top_k), 0]
    assert_same_bits(sampled(backend, rows), x[sources % DISTINCT_ROWS])

    (output,) = backend.launch(
        "moe_expert_reduce",
        {
            "ffn_out": rows,
            "top_k_weight": weights,
            "permute_indices_per_token": row_of_slot,
            "top_k_indices": ids,
        },
    )
    # These tokens own the last rows, so they are the ones that read past 2^31.
    chosen = np.r_[sample_of(tokens), sources]
    total = backend.to_numpy(weights)[chosen].sum(axis=1, keepdims=True, dtype=np.float64)
    actual = backend.to_numpy(backend.take(output, chosen))
    assert_rows_close(actual, total * x[chosen % DISTINCT_ROWS])


def test_ffn_past_2_to_the_31_elements(matrix_backend):
    backend, count = matrix_backend, 32769 * 8
    arguments = Problem(DISTINCT_ROWS, 8192, 8, top_k=1).arguments("moe_expert_ffn")
    x, sums = arguments.pop("permute_input"), np.array([1000, 1000, count - 5, count])
    tensors = backend.tensors(arguments | {"tokens_expert_prefix_sum": sums})
    tensors["permute_input"] = repeated_rows(backend, x, count)
    (output,) = backend.launch("moe_expert_ffn", tensors)

    sample = sample_of(count)
    arguments["tokens_expert_prefix_sum"] = np.searchsorted(sample, sums)
    expected = reference.moe_expert_ffn(x[sample % DISTINCT_ROWS], **arguments)
    assert_rows_close(sampled(backend, output), expected)


@pytest.mark.parametrize(("tokens", "top_k"), [(32769, 8), (262152, 1)])
def test_moe_experts_past_2_to_the_31_elements(matrix_backend, tokens, top_k):
    backend = matrix_backend
    arguments = Problem(DISTINCT_ROWS, 8192, 8, experts=16, top_k=top_k).arguments("moe_experts")
    tensors = backend.tensors(arguments)
    for name in ("x", "topk_idx", "topk_weight"):
        tensors[name] = repeated_rows(backend, arguments[name], tokens)
    (output,) = backend.launch("moe_experts", tensors)
    expected = reference.moe_experts(**arguments)[sample_of(tokens) % DISTINCT_ROWS]
    assert_rows_close(sampled(backend, output), expected)


@pytest.mark.parametrize("quant_method", ["none", "weight_only_int8", "block_wise_fp8"])
def test_expert_256_starts_at_element_2_to_the_31(matrix_backend, quant_method):
    backend = matrix_backend
    problem = Problem(200, 4096, 1024, experts=2, top_k=1, quant_method=quant_method)
    arguments = problem.arguments("moe_experts")
    tensors = backend.tensors(arguments)
    for name, value in arguments.items():
        if "proj" in name and value is not None:
            tensors[name] = backend.take(tensors[name], [0] * 256 + [1])

    tensors["topk_idx"] = backend.tensor(ints(255 + arguments["topk_idx"]))
    for tokens in (200, 4):
        for name in ("x", "topk_idx", "topk_weight"):
            tensors[name] = tensors[name][:tokens]
        (output,) = backend.arrays(backend.launch("moe_experts", tensors))
        assert_matches_reference(backend, "moe_experts", arguments, output, slice(tokens))
