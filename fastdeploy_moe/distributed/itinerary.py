"""Where a rank's tokens go in all-to-all mode, when the host may read the routing."""

from __future__ import annotations

import numpy as np

from .._arrays import Array
from .shards import Shard


class Destinations:
    """The rank that computes each slot of one rank's tokens."""

    def __init__(self, shard: Shard) -> None:
        self._source, self.replicas = shard.rank, shard.replicas
        experts = range(shard.config.num_experts)
        # By id + 1. Ids that name no expert are clipped to either end.
        self._first_holders = np.array([-1, *(shard.holders(e)[0] for e in experts), -1])

    def of(self, topk_idx: Array, batch_invariant: bool) -> Array:
        """Like topk_idx, with -1 for a slot that names no expert."""
        ranks: Array = self._first_holders.take(topk_idx + 1, mode="clip")
        for expert, holders in self.replicas.items():
            token, slot = np.nonzero(topk_idx == expert)
            # Each source starts at another replica, or short batches would all go to the first.
            turn = slot if batch_invariant else np.arange(len(slot)) + self._source
            ranks[token, slot] = np.take(holders, turn % len(holders))
        return ranks


class Itinerary:
    """A token travels once to each rank that computes any of its slots.

    Rows travel, and return, in the order of their destination and then of their token.
    """

    def __init__(self, topk_idx: Array, destinations: Array, ranks: int) -> None:
        goes_to = destinations == np.arange(ranks)[:, None, None]  # [ranks,T,k]
        rank_of_row, token_of_row = goes_to.any(2).nonzero()
        slots = goes_to[rank_of_row, token_of_row]
        self._topk_idx, self._slots = topk_idx, slots

        self.token_of_row: Array = token_of_row
        self.rows_per_rank: list[int] = np.bincount(rank_of_row, minlength=ranks).tolist()

    def row_of_slot(self) -> Array:
        """[k,T], for moe_expert_reduce. A row answers all the slots that went to its rank, so only
        the first of them names it."""
        rows = np.full(self._topk_idx.shape[::-1], -1, np.int32)
        rows[self._slots.argmax(1), self.token_of_row] = np.arange(len(self._slots))
        return rows

    def ids_of_rows(self) -> Array:
        """Only the experts that each row's destination is to compute. It may hold more of them."""
        return np.where(self._slots, self._topk_idx[self.token_of_row], -1).astype(np.int32)
