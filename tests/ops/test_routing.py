"""moe_route, moe_topk_select and noaux_tc."""

import itertools

import numpy as np
import pytest
from support.checks import assert_same_bits, verify
from support.problems import Problem, floats

NAN, INF = np.nan, np.inf
SCORINGS = ["softmax", "sigmoid", "sqrt_softplus", "none"]
EXPERT_COUNTS = [1, 3, 8, 9, 20, 31, 32, 33, 64, 65, 128, 129, 160, 256, 257, 384, 512, 513, 4096]
# (E, n_group, topk_group, k)
GROUPINGS = [
    (4, 2, 1, 2),
    (8, 8, 3, 3),
    (12, 4, 2, 6),
    (64, 8, 8, 6),
    (160, 8, 3, 6),
    (256, 8, 4, 8),
    (384, 3, 1, 8),
    (512, 64, 33, 64),
    (4096, 2, 1, 8),
    (4096, 2048, 5, 10),
]


@pytest.mark.parametrize(
    ("logits", "options", "ids", "weights"),
    [
        pytest.param([NAN, 1, 2, NAN], {}, [2, 1], [0.7311, 0.2689], id="NaN spoils no row"),
        pytest.param([NAN, NAN, NAN, NAN], {}, [0, 1], [0, 0], id="all NaN"),
        pytest.param([-INF, -INF, 3, -INF], {}, [2, 0], [1, 0], id="a forced slot weighs 0"),
        pytest.param([0, INF, 5, INF], {}, [1, 3], [0.5, 0.5], id="+inf is the largest float"),
        pytest.param([-0.0, 0.0, -0.0, 0.0], {}, [0, 1], [0.25, 0.25], id="zeros tie"),
        pytest.param([-300, -200, 0, -250], {}, [2, 1], [1, 0], id="underflow keeps the order"),
        pytest.param(
            [0, 0, 0, 0],
            {"correction_bias": floats([0, 0, 1, 2])},
            [3, 2],
            [0.25, 0.25],
            id="the bias chooses and does not weigh",
        ),
        pytest.param(
            [0, 0],
            {"correction_bias": floats([[7.0, 7.01]]), "top_k": 1},
            [1],
            [0.5],
            id="the bias is not narrowed",
        ),
        pytest.param(
            [0, 0, 0, 0],
            {
                "scoring": "sigmoid",
                "correction_bias": floats([-2, -2.1, -3, -3]),
                "n_group": 2,
                "topk_group": 1,
            },
            [0, 1],
            [0.5, 0.5],
            id="losing groups are not masked with 0",
        ),
        pytest.param(
            [5, 0, 3, 3],
            {"scoring": "none", "n_group": 2, "topk_group": 1},
            [2, 3],
            [3, 3],
            id="a group ranks by its two best",
        ),
        pytest.param(
            [5, 0, 3, 3],
            {"scoring": "none", "n_group": 2, "topk_group": 1, "group_score": "max"},
            [0, 1],
            [5, 0],
            id="or by its best",
        ),
        pytest.param(
            [-1, 0, 400, NAN],
            {"scoring": "sqrt_softplus"},
            [2, 1],
            [20, 0.8326],
            id="sqrt_softplus",
        ),
        pytest.param(
            [1, 3, NAN, 0],
            {"scoring": "none", "renormalize": True, "routed_scaling_factor": 2.0},
            [1, 0],
            [1.5, 0.5],
            id="renormalised and then scaled",
        ),
        pytest.param(
            [3, 2, 0, 1],
            {"group_moe": True, "renormalize": True, "routed_scaling_factor": 3.0},
            [0, 3],
            [1.5, 1.5],
            id="group_moe is renormalised and scaled too",
        ),
        pytest.param(
            [INF, 1, INF, 0],
            {"scoring": "none", "renormalize": True},
            [0, 2],
            [0.5, 0.5],
            id="the sum does not overflow",
        ),
    ],
)
def test_known_routings(backend, logits, options, ids, weights):
    arguments = {"gating_output": floats([logits]), "top_k": 2} | options
    actual_ids, actual_weights = verify(backend, "moe_route", arguments)
    assert actual_ids.tolist() == [ids]
    np.testing.assert_allclose(actual_weights, [weights], atol=1e-4)


@pytest.mark.parametrize("experts", EXPERT_COUNTS)
def test_any_number_of_experts(backend, experts):
    for top_k in {1, min(experts, 8), min(experts, 64)}:
        for scoring, biases in itertools.product(SCORINGS, (False, True)):
            problem = Problem(tokens=9, experts=experts, top_k=top_k, biases=biases)
            verify(backend, "moe_route", problem.arguments("moe_route", scoring=scoring))


@pytest.mark.parametrize("tokens", [1, 31, 32, 33, 64, 65, 256, 257, 513, 4097, 20000])
def test_any_number_of_tokens(backend, tokens):
    problem = Problem(tokens=tokens, experts=32, top_k=4)
    verify(backend, "moe_route", problem.arguments("moe_route", renormalize=True))


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(("experts", "n_group", "topk_group", "top_k"), GROUPINGS)
def test_group_limits(backend, scoring, experts, n_group, topk_group, top_k):
    for biases, group_score in itertools.product((False, True), ("top2", "max")):
        arguments = Problem(tokens=19, experts=experts, top_k=top_k, biases=biases).arguments(
            "moe_route",
            scoring=scoring,
            n_group=n_group,
            topk_group=topk_group,
            group_score=group_score,
            renormalize=biases,
            routed_scaling_factor=2.5,
        )
        verify(backend, "moe_route", arguments)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(("experts", "n_group", "topk_group", "top_k"), GROUPINGS[:-1])
@pytest.mark.parametrize(
    "values", [[0, 1, 2], [NAN, -INF, INF, 1, -1], [NAN] * 30 + [1]], ids=["ties", "special", "NaN"]
)
def test_ties_and_special_values(backend, scoring, experts, n_group, topk_group, top_k, values):
    rng = np.random.default_rng(0)
    arguments = {
        "gating_output": floats(rng.choice(values, (6, experts))),
        "top_k": top_k,
        "scoring": scoring,
        "renormalize": True,
    }
    groups = {"n_group": n_group, "topk_group": topk_group}
    bias = {"correction_bias": floats(rng.integers(-1, 2, experts))}
    for options in ({}, groups, groups | bias, groups | {"group_score": "max"}):
        verify(backend, "moe_route", arguments | options)


def test_sqrt_softplus_is_close_far_from_zero(backend):
    """log(1 + exp(x)) would give 0 at one end, and overflow at the other."""
    logits = floats(np.linspace(-160, 120, 561)[:, None])
    arguments = {"gating_output": logits, "top_k": 1, "scoring": "sqrt_softplus"}
    _, weights = backend.call("moe_route", arguments)
    np.testing.assert_allclose(weights, np.logaddexp(0, logits.astype(float)) ** 0.5, rtol=2e-5)


def test_a_bias_that_is_not_finite_still_gives_distinct_experts(backend):
    bias = floats([NAN, INF, 0, -INF, 1, NAN])
    arguments = Problem(experts=6, top_k=6).arguments("moe_route", correction_bias=bias)
    ids, _ = verify(backend, "moe_route", arguments)
    assert (ids == [1, 4, 2, 0, 3, 5]).all()


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("renormalize", [False, True])
def test_topk_select(backend, biases, renormalize):
    arguments = Problem(tokens=70, experts=72, top_k=6, biases=biases).arguments(
        "moe_topk_select", apply_norm_weight=renormalize
    )
    plain = verify(backend, "moe_topk_select", arguments)
    fused = backend.call("moe_topk_select", arguments | {"enable_softmax_top_k_fused": True})
    assert_same_bits(fused, plain)


@pytest.mark.parametrize(("experts", "n_group", "topk_group", "top_k"), GROUPINGS)
@pytest.mark.parametrize("renormalize", [False, True])
def test_noaux_tc(backend, experts, n_group, topk_group, top_k, renormalize):
    arguments = Problem(tokens=35, experts=experts, top_k=top_k).arguments(
        "noaux_tc", n_group=n_group, topk_group=topk_group, renormalize=renormalize
    )
    arguments["scores"][1, ::2] = arguments["scores_with_bias"][2, ::3] = NAN
    verify(backend, "noaux_tc", arguments)
