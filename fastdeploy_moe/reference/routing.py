"""Which experts each token takes, and with what weight."""

from collections.abc import Callable

import numpy as np

from .arrays import Array, real_rows

LARGEST_FLOAT = float(np.finfo(np.float32).max)
SUM_EPSILON = 1e-20


def clean(scores: Array) -> Array:
    """NaN counts as -inf, and +inf as the largest float32."""
    return np.where(np.isnan(scores), -np.inf, np.minimum(scores, LARGEST_FLOAT))


def sigmoid(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-values))


def softmax(logits: Array) -> Array:
    """Along the last axis. Where every logit is -inf, every probability is 0."""
    peak = np.maximum(logits.max(axis=-1, keepdims=True), -LARGEST_FLOAT)
    powers = np.exp(logits - peak)
    return powers / np.maximum(powers.sum(axis=-1, keepdims=True), 1.0)


_SCORINGS: dict[str, Callable[[Array], Array]] = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "sqrt_softplus": lambda logits: np.sqrt(np.logaddexp(0, logits)),
    "none": lambda logits: logits,
}


def probabilities(logits: Array, scoring: str) -> Array:
    return _SCORINGS[scoring](clean(real_rows(logits)))


def group_probabilities(logits: Array, n_group: int) -> Array:
    """[T,E] with a softmax inside each group."""
    logits = probabilities(logits, "none")
    return softmax(split_groups(logits, n_group)).reshape(logits.shape)


def ranking(logits: Array, scoring: str, bias: Array | None, grouped: bool) -> Array:
    """The scores that choose the experts."""
    if bias is not None:
        return clean(probabilities(logits, scoring) + clean(real_rows(bias)))
    # The logits rank the experts as p does, and unlike p they never underflow into a tie.
    return probabilities(logits, scoring if grouped else "none")


def best_first(scores: Array) -> Array:
    """The indices that sort each row from largest to smallest, ties to the lower index."""
    return np.argsort(-scores, axis=-1, kind="stable")


def split_groups(scores: Array, n_group: int) -> Array:
    return scores.reshape(len(scores), n_group, scores.shape[1] // n_group)


def group_ranks(scores: Array, n_group: int, group_score: str = "top2") -> Array:
    """[T,n_group]: the sum of each group's two largest scores, or its largest."""
    count = {"top2": 2, "max": 1}[group_score]
    return np.sort(split_groups(scores, n_group), axis=-1)[..., -count:].sum(axis=-1)


def choose(
    scores: Array, top_k: int, n_group: int, topk_group: int, group_score: str = "top2"
) -> Array:
    if topk_group == n_group:
        return best_first(scores)[:, :top_k]
    size = scores.shape[1] // n_group
    kept = np.sort(best_first(group_ranks(scores, n_group, group_score))[:, :topk_group], axis=1)
    candidates = (kept[:, :, None] * size + np.arange(size)).reshape(len(scores), topk_group * size)
    best = best_first(np.take_along_axis(scores, candidates, axis=1))[:, :top_k]
    return np.take_along_axis(candidates, best, axis=1)


def group_winners(logits: Array, n_group: int) -> Array:
    """`group_moe`'s choice: slot j is the best expert of group j."""
    groups = split_groups(probabilities(logits, "none"), n_group)
    return groups.argmax(axis=-1) + np.arange(n_group) * groups.shape[-1]


def weigh(p: Array, ids: Array, renormalize: bool, factor: float) -> Array:
    """The weights of the experts `ids`: always finite in float32, and 0 for a -inf score."""
    weights = np.take_along_axis(p, ids, axis=1)
    weights = np.where(weights == -np.inf, 0.0, weights)
    if renormalize:
        weights = weights / (weights.sum(axis=1, keepdims=True) + SUM_EPSILON)
    return np.clip(weights * factor, -LARGEST_FLOAT, LARGEST_FLOAT)


def moe_route(
    gating_output: Array,
    top_k: int,
    *,
    scoring: str = "softmax",
    correction_bias: Array | None = None,
    n_group: int = 1,
    topk_group: int = 1,
    group_score: str = "top2",
    renormalize: bool = False,
    routed_scaling_factor: float = 1.0,
    group_moe: bool = False,
) -> tuple[Array, Array]:
    if group_moe:
        p, ids = group_probabilities(gating_output, top_k), group_winners(gating_output, top_k)
    else:
        p = probabilities(gating_output, scoring)
        scores = ranking(gating_output, scoring, correction_bias, topk_group < n_group)
        ids = choose(scores, top_k, n_group, topk_group, group_score)
    return ids.astype(np.int32), weigh(p, ids, renormalize, routed_scaling_factor)


def moe_topk_select(
    gating_logits: Array,
    bias: Array | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool = False,
) -> tuple[Array, Array]:
    ids, weights = moe_route(
        gating_logits, moe_topk, correction_bias=bias, renormalize=apply_norm_weight
    )
    return ids.astype(np.int64), weights


def noaux_tc(
    scores: Array,
    scores_with_bias: Array,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
) -> tuple[Array, Array, Array]:
    p = probabilities(scores, "none")
    ids = choose(probabilities(scores_with_bias, "none"), topk, n_group, topk_group)
    values = weigh(p, ids, renormalize, routed_scaling_factor)
    dense = np.zeros_like(p)
    np.put_along_axis(dense, ids, values, axis=1)
    return dense, values, ids.astype(np.int64)
