"""moe_expert_ffn: what its counts and options mean."""

import os

import numpy as np
import pytest
from support.checks import assert_rows_close, is_nan, is_unwritten, verify
from support.problems import BF16, Problem, low_latency_layout

from fastdeploy_moe import reference

OP = "moe_expert_ffn"


@pytest.mark.parametrize(
    ("activation", "hidden_values", "expected"),
    [
        ("swiglu", [1, 2, 3, 4], [2.1932, 7.0464]),
        ("swigluoai", [1, 2, 9, -9], [2.5374, -41.9997]),
    ],
)
def test_where_the_gate_is(matrix_backend, activation, hidden_values, expected):
    arguments = {
        "permute_input": np.array([[1, 0]], BF16),
        "tokens_expert_prefix_sum": np.array([1]),
        "up_gate_proj_weight": np.array([[hidden_values, [0] * 4]], BF16),
        "down_proj_weight": np.eye(2, dtype=BF16)[None],
        "activation": activation,
    }
    assert_rows_close(verify(matrix_backend, OP, arguments), np.array([expected]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("prefix_sums", [[0, 0, 0, 0], [1, 1, 4, 9], [100, 150, 150, 290]])
@pytest.mark.parametrize("hidden", [64, 45])
def test_rows_past_the_last_sum_are_zero(matrix_backend, dtype, prefix_sums, hidden):
    used = prefix_sums[-1]
    arguments = Problem(used + 3, hidden, biases=True).arguments(
        OP, tokens_expert_prefix_sum=np.array(prefix_sums, dtype)
    )
    arguments["permute_input"][used:] = np.nan
    assert not verify(matrix_backend, OP, arguments)[used:].any()


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize(("hidden", "width"), [(64, 64), (72, 40), (45, 19)])
def test_idle_experts_are_never_mixed_in(matrix_backend, rows, hidden, width):
    arguments = Problem(0, hidden, width, counts=(0, 0, rows, 0), biases=True).arguments(OP)
    for name in ("up_gate_proj_weight", "down_proj_weight", "up_gate_proj_bias"):
        arguments[name][[0, 1, 3]] = np.nan
    verify(matrix_backend, OP, arguments)


@pytest.mark.skipif("PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, reason="needs dirty memory")
@pytest.mark.parametrize("counts", [(0, 3, 1), (130, 0, 260)])
def test_low_latency_padding_is_not_written(matrix_backend, counts):
    slots = max(counts) + 2
    arguments = low_latency_layout(Problem(counts=counts).arguments(OP), slots)
    arguments["tokens_expert_prefix_sum"] = np.array(counts, np.int32)
    output = verify(matrix_backend, OP, arguments)
    assert is_unwritten(output[np.arange(slots) >= np.array(counts)[:, None]]).all()


@pytest.mark.parametrize("name", ["None", "w16a16"])
def test_other_spellings_and_unused_arguments(backend, name):
    arguments = Problem(biases=True).arguments(OP, quant_method=name)
    arguments["up_gate_proj_bias"] = arguments["up_gate_proj_bias"][:, None]
    hints = {
        "expert_idx_per_token": np.zeros(10, np.int32),
        "estimate_total_token_nums": 3,
        "hadamard_block_size": 64,
    }
    assert_rows_close(backend.call(OP, arguments | hints), reference.moe_expert_ffn(**arguments))


@pytest.mark.parametrize(
    ("counts", "low_latency"),
    [
        ([-1, 2, 4, 10], False),
        ([5, 3, 8, 10], False),
        ([2, 4, 6, 11], False),
        ([2, 2**40, 2**40, 2**40], False),
        ([2, 4, 6, 2**32 + 10], False),
        ([1, 6, 1, 1], True),
        ([1, -1, 1, 1], True),
        ([1, 2**32 + 1, 1, 1], True),
    ],
)
def test_impossible_counts(matrix_backend, counts, low_latency):
    arguments = Problem().arguments(OP)
    if low_latency:
        arguments = low_latency_layout(arguments, 5)
        arguments["permute_input"][...] = 1
    arguments["tokens_expert_prefix_sum"] = np.array(counts)
    if matrix_backend.on_gpu:
        output = matrix_backend.call(OP, arguments)
        assert (is_nan(output) & ~is_unwritten(output)).any()
    else:
        with pytest.raises(ValueError, match="tokens_expert_prefix_sum"):
            matrix_backend.call(OP, arguments)
