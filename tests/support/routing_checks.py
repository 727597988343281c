"""Routing must equal the reference, except that scores within float32 rounding may swap."""

import numpy as np

from fastdeploy_moe.reference import routing

# Relative error of a float32 softmax or sigmoid whose exponents reach about -80.
SCORE_ERROR = 2e-5
SUM_ERROR = 2.0**-22
UNDERFLOW = 1e-37


def beats(scores, slack, identities):
    """[a,b]: a must come before b, being clearly larger, or the very same and earlier."""
    same = (identities[:, None] == identities[None]).all(axis=-1)
    return ((scores - slack)[:, None] > scores + slack) | np.triu(same, 1)


def assert_only_rounding_differs(ids, p, scores, n_group, topk_group, group_score):
    """For one token whose ids are not the reference's."""
    slack = SCORE_ERROR * np.abs(p) + SUM_ERROR * np.abs(scores) + UNDERFLOW
    slack = np.where(np.isfinite(slack), slack, 0)
    groups, group_slack = scores.reshape(n_group, -1), slack.reshape(n_group, -1)
    best = np.argsort(groups)[:, -{"top2": 2, "max": 1}[group_score] :]
    tops = np.take_along_axis(groups, best, axis=1)
    order = beats(tops.sum(axis=1), np.take_along_axis(group_slack, best, 1).sum(axis=1), tops)

    kept = np.isin(np.arange(n_group), ids // groups.shape[1])
    kept |= order[:, kept].any(axis=1) | (order.sum(axis=1) >= n_group - topk_group)
    assert kept.sum() <= topk_group, f"ids {ids} come from a losing group"

    remaining = kept.repeat(groups.shape[1])
    order = beats(scores, slack, scores[:, None])
    for expert in ids:
        assert remaining[expert], f"ids {ids} repeat an expert"
        better = np.flatnonzero(order[:, expert] & remaining)
        assert not better.size, f"ids {ids} take {expert} before {better}"
        remaining[expert] = False


def assert_weights(weights, p, ids, renormalize, factor):
    assert weights.dtype == np.float32 and weights.shape == ids.shape
    expected = routing.weigh(p, ids, renormalize, factor)
    tolerance = SCORE_ERROR * np.abs(expected) + 1e-9
    if renormalize:
        # Raw scores of both signs cancel in the divisor, which magnifies its rounding.
        shares = np.abs(routing.weigh(p, ids, True, 1.0)).sum(axis=1, keepdims=True)
        tolerance *= np.maximum(shares, 1)
    wrong = np.flatnonzero(~(np.abs(weights - expected) <= tolerance).all(axis=1))
    assert not wrong.size, f"token {wrong[0]} weighs {weights[wrong[0]]}, not {expected[wrong[0]]}"


def assert_routing(
    ids,
    weights,
    gating_output,
    top_k,
    *,
    scoring="softmax",
    correction_bias=None,
    n_group=1,
    topk_group=1,
    group_score="top2",
    renormalize=False,
    routed_scaling_factor=1.0,
    group_moe=False,
    choice_scores=None,
):
    """Takes moe_route's arguments, and noaux_tc's `choice_scores`."""
    if group_moe:
        np.testing.assert_array_equal(ids, routing.group_winners(gating_output, top_k))
        p = routing.group_probabilities(gating_output, top_k)
        return assert_weights(weights, p, ids, renormalize, routed_scaling_factor)

    p = routing.probabilities(gating_output, scoring)
    if choice_scores is not None:
        scores = routing.probabilities(choice_scores, "none")
    else:
        scores = routing.ranking(gating_output, scoring, correction_bias, topk_group < n_group)
    expected = routing.choose(scores, top_k, n_group, topk_group, group_score)
    assert ids.shape == expected.shape
    if correction_bias is None and topk_group == n_group:
        np.testing.assert_array_equal(ids, expected)
    assert ((ids >= 0) & (ids < p.shape[1])).all()
    for token in np.flatnonzero((ids != expected).any(axis=1)):
        rounded = 0.0 if scoring == "none" else p[token]
        assert_only_rounding_differs(
            ids[token], rounded, scores[token], n_group, topk_group, group_score
        )
    return assert_weights(weights, p, ids, renormalize, routed_scaling_factor)
