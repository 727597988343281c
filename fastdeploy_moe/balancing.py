"""How busy each expert is, and where to put the experts so that the ranks are equally busy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ._arrays import Array
from .shares import split_experts


def count_load(topk_idx: Array, experts: int) -> Array:
    """int64 [E]: how many slots name each expert. Negative ids are skipped."""
    if topk_idx.dtype not in (np.int32, np.int64):
        raise TypeError(f"topk_idx must be int32 or int64, but is {topk_idx.dtype}")
    ids = topk_idx[topk_idx >= 0]
    if ids.size and ids.max() >= experts:
        raise ValueError(f"topk_idx must be below the {experts} experts, but holds {ids.max()}")
    return np.bincount(ids, minlength=experts)


def balanced_placement(load: Sequence[int], ranks: int) -> list[int]:
    """A rank for each expert that evens out `load`, with as many experts a rank as by default."""
    counts = np.asarray(load, np.float64)
    if counts.ndim != 1:
        raise ValueError(f"load must have shape [E], but has {list(counts.shape)}")
    room = [len(part) for part in split_experts(len(counts), ranks)]
    totals, placement = [0.0] * ranks, [0] * len(counts)
    for expert in np.argsort(-counts, kind="stable"):
        # Among equals, the rank with least room: a busy expert should have the fewest neighbours.
        owner = min((r for r in range(ranks) if room[r]), key=lambda r: (totals[r], room[r]))
        placement[expert] = owner
        totals[owner] += counts[expert]
        room[owner] -= 1
    return placement
