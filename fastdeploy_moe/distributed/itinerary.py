"""Where a rank's tokens go in all-to-all mode, and where their results come back."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._arrays import Array


class Itinerary:
    """A token travels once to each rank that owns any of its experts.

    Rows travel, and return, in the order of their destination and then of their token.
    """

    def __init__(self, topk_idx: Array, owners: Sequence[int], ranks: int) -> None:
        tokens, top_k = topk_idx.shape
        token, slot = np.nonzero((topk_idx >= 0) & (topk_idx < len(owners)))
        destination = np.array(owners)[topk_idx[token, slot]]
        trips, first_slots = np.unique(destination * tokens + token, return_index=True)

        self.token_of_row: Array = token[first_slots]
        self.rows_per_rank: list[int] = np.bincount(
            destination[first_slots], minlength=ranks
        ).tolist()
        # [k,T], for moe_expert_reduce. A row answers all the slots that went to its rank, so only
        # the first of them names it.
        self.row_of_slot: Array = np.full((top_k, tokens), -1, np.int32)
        self.row_of_slot[slot[first_slots], self.token_of_row] = np.arange(len(trips))
