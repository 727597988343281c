"""The comparisons forgive rounding and nothing else."""

import numpy as np
import pytest
from support.checks import assert_rows_close
from support.problems import BF16, floats, ints
from support.routing_checks import assert_routing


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
