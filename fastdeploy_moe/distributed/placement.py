"""Which rank holds each expert."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

import numpy as np


def split(size: int, ranks: int, step: int = 1) -> list[range]:
    """Consecutive parts, as even as cuts at multiples of `step` allow. The last may be empty."""
    each, extra = divmod(math.ceil(size / step), ranks)
    cuts = [min((rank * each + min(rank, extra)) * step, size) for rank in range(ranks + 1)]
    return [range(cuts[rank], cuts[rank + 1]) for rank in range(ranks)]


def _split_experts(experts: int, ranks: int) -> list[range]:
    if not 1 <= ranks <= experts:
        raise ValueError(f"{experts} experts can be spread over 1 to {experts} ranks, not {ranks}")
    return split(experts, ranks)


def owners_of(placement: Sequence[int] | None, experts: int, ranks: int) -> tuple[int, ...]:
    """Each expert's rank. By default the ranks hold consecutive experts."""
    parts = _split_experts(experts, ranks)
    if placement is None:
        return tuple(owner for owner, part in enumerate(parts) for _ in part)
    owners = tuple(placement)
    if not all(isinstance(owner, numbers.Integral) for owner in owners):
        raise TypeError(f"placement must be a sequence of ints, but is {placement!r}")
    if len(owners) != experts or set(owners) != set(range(ranks)):
        raise ValueError(
            f"placement must give each of the {experts} experts a rank, and use every rank from 0 "
            f"to {ranks - 1}, but has {len(owners)} entries with the ranks {sorted(set(owners))}"
        )
    return tuple(map(int, owners))


def balanced_placement(load: Sequence[int], ranks: int) -> list[int]:
    """A rank for each expert that evens out `load`, with as many experts a rank as by default."""
    counts = np.asarray(load, np.float64)
    if counts.ndim != 1:
        raise ValueError(f"load must have shape [E], but has {list(counts.shape)}")
    room = [len(part) for part in _split_experts(len(counts), ranks)]
    totals, placement = [0.0] * ranks, [0] * len(counts)
    for expert in np.argsort(-counts, kind="stable"):
        # Among equals, the rank with least room: a busy expert should have the fewest neighbours.
        owner = min((r for r in range(ranks) if room[r]), key=lambda r: (totals[r], room[r]))
        placement[expert] = owner
        totals[owner] += counts[expert]
        room[owner] -= 1
    return placement
