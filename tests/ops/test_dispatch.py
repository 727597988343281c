"""moe_expert_dispatch with plain copies."""

import numpy as np
import pytest
from support.checks import assert_same_bits, verify
from support.problems import BF16, FP16, FP32, Problem, floats

OP = "moe_expert_dispatch"


@pytest.mark.parametrize("tokens", [1, 2, 31, 32, 33, 64, 65, 255, 256, 257, 512, 513])
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (32, 8), (64, 6), (128, 8), (256, 8)])
def test_short_batches(backend, tokens, experts, top_k):
    verify(backend, OP, Problem(tokens, 40, experts=experts, top_k=top_k).arguments(OP))


@pytest.mark.parametrize("experts", [1, 3, 20, 33, 160, 257, 384, 512, 513, 4096])
@pytest.mark.parametrize("tokens", [1, 40, 300])
def test_any_number_of_experts(backend, experts, tokens):
    problem = Problem(tokens, 8, experts=experts, top_k=min(experts, 10), biases=tokens == 40)
    verify(backend, OP, problem.arguments(OP))


@pytest.mark.parametrize(
    "problem",
    [
        Problem(4095, 8, experts=8, top_k=2),
        Problem(4096, 8, experts=128, top_k=8, skew=2),
        Problem(4097, 8, experts=256, top_k=8, biases=True),
        Problem(8192, 8, experts=1024, top_k=8),
        Problem(20000, 8, experts=32, top_k=8, skew=1),
        Problem(1100, 8, experts=4096, top_k=64),
        Problem(3000, 8, experts=64, top_k=64),
        Problem(65536, 8, experts=4, top_k=1, skew=100),
        Problem(70000, 8, experts=1, top_k=1),
    ],
    ids=str,
)
def test_long_batches_equal_a_stable_sort(backend, problem):
    verify(backend, OP, problem.arguments(OP))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("hidden", [1, 7, 46, 64, 1024, 2880, 7169, 8192])
def test_any_row_length(backend, dtype, hidden):
    for tokens in (3, 70):
        verify(backend, OP, Problem(tokens, hidden, experts=8, top_k=3, dtype=dtype).arguments(OP))


@pytest.mark.parametrize(
    ("logits", "options", "ids", "weights"),
    [
        ([-5, -2, -9, -3], {"topk_only_mode": True}, [1, 3], [-2, -3]),
        ([3, 2, 0, 1], {"group_moe": True}, [0, 3], [0.7311, 0.7311]),
        ([3, 2, 0, 1], {"group_moe": True, "topk_only_mode": True}, [0, 1], [3, 2]),
        ([0, 0, 0, 0], {"gating_correction_bias": floats([0, 0, 1, 2])}, [3, 2], [0.25, 0.25]),
        ([np.nan, np.nan, 1, 1], {"group_moe": True}, [0, 2], [0, 0.5]),
    ],
)
def test_known_routings(backend, logits, options, ids, weights):
    arguments = Problem(tokens=1).arguments(OP, gating_output=floats([logits]), **options)
    outputs = verify(backend, OP, arguments)
    assert outputs[4].tolist() == [ids]
    np.testing.assert_allclose(outputs[3], [weights], atol=1e-4)


@pytest.mark.parametrize("mode", ["group_moe", "topk_only_mode"])
@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (6, 2), (8, 8), (60, 4), (256, 8), (330, 3), (4096, 64)]
)
def test_modes_hold_for_any_number_of_experts(backend, mode, experts, top_k):
    for tokens in (2, 300):
        problem = Problem(tokens, 8, experts=experts, top_k=top_k)
        verify(backend, OP, problem.arguments(OP, **{mode: True}))


@pytest.mark.parametrize("padding", [np.nan, np.inf, -np.inf])
def test_padding_rows_disturb_no_other_token(backend, padding):
    arguments = Problem(tokens=4, experts=8).arguments(OP)
    clean = verify(backend, OP, arguments)
    arguments["input"][3] = arguments["gating_output"][3] = padding
    rows, _, row_of_slot, weights, ids, _ = verify(backend, OP, arguments)
    assert ids[3].tolist() == [0, 1]
    assert sorted(row_of_slot.ravel()) == list(range(8))
    assert_same_bits(
        (rows[row_of_slot[:, :3]], weights[:3], ids[:3]),
        (clean[0][clean[2][:, :3]], clean[3][:3], clean[4][:3]),
    )


@pytest.mark.parametrize(
    "name", ["w4a8", "none", "None", "weight_only_int8", "weight_only_int4", "block_wise_fp8"]
)
def test_a_quant_type_without_a_scale_is_a_plain_copy(backend, name):
    assert verify(backend, OP, Problem().arguments(OP, moe_quant_type=name))[0].dtype == BF16
