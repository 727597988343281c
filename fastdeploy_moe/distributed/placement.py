"""Which ranks hold each expert."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import Array

# For each expert, its rank or the ranks of its replicas.
Placement = Sequence[int | Sequence[int]]
Owners = tuple[int | tuple[int, ...], ...]


def split(size: int, ranks: int, step: int = 1) -> list[range]:
    """Consecutive parts, as even as cuts at multiples of `step` allow. The last may be empty."""
    each, extra = divmod(math.ceil(size / step), ranks)
    cuts = [min((rank * each + min(rank, extra)) * step, size) for rank in range(ranks + 1)]
    return [range(cuts[rank], cuts[rank + 1]) for rank in range(ranks)]


def owners_of(placement: Placement | None, experts: int, ranks: int) -> Owners:
    """The placement in one canonical form. By default the ranks hold consecutive experts."""
    if placement is None:
        _check_enough_slots(experts, ranks)
        return tuple(owner for owner, part in enumerate(split(experts, ranks)) for _ in part)
    holders = [_holders(expert, entry) for expert, entry in enumerate(placement)]
    used = set().union(*holders)
    if len(holders) != experts or used != set(range(ranks)):
        raise ValueError(
            f"placement must give each of the {experts} experts a rank, and use every rank from 0 "
            f"to {ranks - 1}, but has {len(holders)} entries with the ranks {sorted(used)}"
        )
    return tuple(entry if len(entry) > 1 else entry[0] for entry in holders)


def balanced_placement(
    load: Sequence[int], ranks: int, spare_slots: int = 0
) -> list[int | list[int]]:
    """A placement that evens out `load`, and the number of experts on each rank.

    `spare_slots` is room for that many more experts, over all ranks. It goes to replicas of the
    busiest, which then get a list of ranks.
    """
    counts = np.asarray(load, np.float64)
    if counts.ndim != 1:
        raise ValueError(f"load must have shape [E], but has {list(counts.shape)}")
    if wrong := [count for count in counts if not 0 <= count < math.inf]:
        raise ValueError(f"load must be finite and not negative, but holds {wrong[0]}")
    for name, value in (("ranks", ranks), ("spare_slots", spare_slots)):
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an int, but is {type(value).__name__}")
    most = len(counts) * max(ranks - 1, 0)
    if not 0 <= spare_slots <= most:
        raise ValueError(
            f"spare_slots must be 0 to {most}, which puts every expert on every rank, "
            f"but is {spare_slots}"
        )
    _check_enough_slots(len(counts) + spare_slots, ranks)

    copies = np.ones(len(counts), int)
    for _ in range(spare_slots):
        copies[np.argmax(np.where(copies < ranks, counts / copies, -1))] += 1
    # Dealt out in turn, an expert's replicas come to different ranks.
    busiest_first = np.argsort(-counts / copies, kind="stable")
    experts = np.repeat(busiest_first, copies[busiest_first])
    owners = np.arange(len(experts)) % ranks
    while _swap_two_slots(experts, (counts / copies)[experts], owners):
        pass
    holders = [sorted(owners[experts == expert].tolist()) for expert in range(len(counts))]
    return [entry if len(entry) > 1 else entry[0] for entry in holders]


def _swap_two_slots(experts: Array, loads: Array, owners: Array) -> bool:
    """Makes the best swap of the busiest rank that has any which brings two ranks closer."""
    totals = np.bincount(owners, loads)
    holds = np.zeros((len(totals), experts.max() + 1), bool)
    holds[owners, experts] = True
    for rank in np.argsort(-totals, kind="stable"):
        own = np.flatnonzero(owners == rank)
        moved = loads[own, None] - loads
        gains = moved * (totals[rank] - totals[owners] - moved)  # half the fall of Σ totals²
        gains[holds[owners, experts[own, None]] | holds[rank, experts]] = 0
        row, other = np.unravel_index(gains.argmax(), gains.shape)
        if gains[row, other] > 1e-10 * totals[rank] ** 2:  # more than rounding
            owners[own[row]], owners[other] = owners[other], rank
            return True
    return False


def _check_enough_slots(experts: int, ranks: int) -> None:
    if not 1 <= ranks <= experts:
        raise ValueError(f"{experts} experts can be spread over 1 to {experts} ranks, not {ranks}")


def _holders(expert: int, entry: Any) -> tuple[int, ...]:
    ranks = list(entry) if isinstance(entry, Sequence | np.ndarray) else [entry]
    if not all(isinstance(rank, numbers.Integral) for rank in ranks):
        raise TypeError(
            f"placement must hold ints or lists of ints, but has {entry!r} for expert {expert}"
        )
    if not ranks or len(set(ranks)) < len(ranks):
        raise ValueError(
            f"placement must give expert {expert} one or more different ranks, but has {entry!r}"
        )
    return tuple(sorted(map(int, ranks)))
