"""The comparisons forgive rounding and nothing else."""

import numpy as np
import pytest
from support.checks import assert_rows_close
from support.problems import BF16, FP16, Problem, floats, ints
from support.routing_checks import assert_routing

from fastdeploy_moe import reference
from fastdeploy_moe.testing.accuracy import assert_as_close_as_fp8, fp8_activations, round_to_fp8


def check_ids(ids, scores, **options):
    """The scores come from the bias alone, so that they count as rounded."""
    logits = np.zeros((1, len(scores)), np.float32)
    options |= {"scoring": "sigmoid", "correction_bias": floats(scores)}
    assert_routing(ints([ids]), floats([[0.5, 0.5]]), logits, 2, **options)


def test_near_ties_may_go_either_way():
    check_ids([0, 1], [1, 1.0000002, 0, 0])
    check_ids([0, 1], [1, 0, 1.0000002, 0], n_group=2, topk_group=1)


@pytest.mark.parametrize(
    ("ids", "scores", "n_group"),
    [
        pytest.param([0, 1], [1, 1.001, 0, 0], 1, id="order"),
        pytest.param([0, 2], [1, 0.5, 0.4, 0], 1, id="choice"),
        pytest.param([1, 0], [1, 1, 0, 0], 1, id="an exact tie"),
        pytest.param([0, 0], [1, 1, 0, 0], 1, id="a repeat"),
        pytest.param([0, 1], [3, 0, 2, 2], 2, id="a losing group"),
        pytest.param([2, 3], [1, 0, 1, 0], 2, id="an exact tie of groups"),
    ],
)
def test_a_wrong_routing_is_caught(ids, scores, n_group):
    with pytest.raises(AssertionError, match="ids"):
        check_ids(ids, scores, n_group=n_group)


@pytest.mark.parametrize(("right", "wrong"), [(1, 1.02), (1, np.nan), (0, 1e-30)])
def test_one_bad_row_in_many_is_caught(right, wrong):
    expected = np.ones((1000, 8))
    actual = expected.astype(BF16)
    expected[7], actual[7] = right, wrong
    with pytest.raises(AssertionError, match="1 of 1000 rows"):
        assert_rows_close(actual, expected)


def test_float16_may_not_be_as_far_off_as_bfloat16():
    expected = np.random.default_rng(0).standard_normal((10, 256))
    assert_rows_close(expected.astype(FP16), expected)
    with pytest.raises(AssertionError, match="10 of 10 rows"):
        assert_rows_close(expected.astype(BF16).astype(FP16), expected)


def test_each_128_values_have_their_own_fp8_scale():
    row = np.zeros((1, 258))
    row[0, [0, 1, 256, 257]] = 448, 17.5, 4.48, 0.175
    np.testing.assert_allclose(
        round_to_fp8(row)[0, [0, 1, 128, 256, 257]], [448, 18, 0, 4.48, 0.18]
    )


def test_fp8_activations_are_held_to_the_usual_rule():
    arguments = Problem(50, 256, 128, quant_method="block_wise_fp8").arguments("moe_experts")
    expected = reference.moe_experts(**arguments)
    with fp8_activations():
        rounded = reference.moe_experts(**arguments)
    errors = reference.row_errors(rounded, expected)[:, None]
    only_x = reference.moe_experts(**arguments | {"x": round_to_fp8(arguments["x"])})
    assert reference.row_errors(only_x, expected).mean() < 0.9 * errors.mean()

    assert_as_close_as_fp8(rounded.astype(BF16), expected, rounded)
    for factor, message in [
        (1 + 0.2 * (errors == errors.max()), "1 of 50"),
        (errors.max() / errors, "mean"),
    ]:
        with pytest.raises(AssertionError, match=message):
            worse = expected + factor * (rounded - expected)
            assert_as_close_as_fp8(worse.astype(BF16), expected, rounded)
