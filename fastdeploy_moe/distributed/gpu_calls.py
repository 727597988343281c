"""A call of a sharded layer on a GPU: each mode's work, with the collectives in between."""

from __future__ import annotations

import numpy as np
import paddle

from .._bindings import Tensor
from ..ops import moe_expert_reduce
from .agreement import Call, Opening, open_call
from .calls import ExchangingCaller, SummingCaller
from .itinerary import Itinerary
from .tensors import as_rows
from .work import row_bytes


class Summing(SummingCaller):
    def finish(self, x: Tensor, part: Tensor) -> Tensor:
        signature = self._signature(x)
        stamp = self.work.stamp(x, signature)
        message = self.work.message(part, stamp)
        call = Call(
            Opening(True, message.shape[0], False), signature, lambda: self._facts(x, stamp)
        )
        total = open_call(self._ranks, call, message, self._is_first)
        self._is_first = False
        return self.work.output(total, part)


class FixedExchange(ExchangingCaller):
    """With `max_tokens_per_rank`."""

    def finish(self, x: Tensor, ids: Tensor, weights: Tensor, home: Tensor) -> Tensor:
        work, most, top_k = self.work, self._identity["max_tokens_per_rank"], ids.shape[1]
        signature = self._signature(x, top_k)
        message = work.message(x, ids, weights, most, signature)
        opening = Opening(False, message.shape[0], False, (most, x.shape[-1], x.dtype))
        call = Call(opening, signature, lambda: self._facts(x, top_k))
        messages = open_call(self._ranks, call, message, self._is_first)
        self._is_first = False
        answers = self._ranks.exchange_evenly(work.answers(messages, x, top_k))
        return work.output(messages, answers, home)


class RoutedExchange(ExchangingCaller):
    """For any number of tokens, which go only where they are needed."""

    def finish(self, x: Tensor, ids: Tensor, weights: Tensor, home: Tensor) -> Tensor:
        ranks, upload, top_k = self._ranks, self._tensors.upload, ids.shape[1]
        routing, signature = ids.numpy(), self._signature(x, top_k)
        destinations = self._destinations.of(routing, self._local.batch_invariant)
        trips = Itinerary(routing, destinations, ranks.count)

        counts = np.array([signature, *trips.rows_per_rank], np.int32).view(np.uint8)
        call = Call(Opening(False, counts.size, True), signature, lambda: self._facts(x, top_k))
        all_counts = open_call(ranks, call, upload(counts), reads=True).numpy()
        sent = trips.rows_per_rank
        received = all_counts.view(np.int32).reshape(ranks.count, -1)[:, 1 + ranks.rank].tolist()

        arrived = ranks.exchange(self._outgoing(x, ids, weights, trips), sent, received)
        if arrived.shape[0]:
            answers = self.work.compute(arrived, x, top_k)
        else:
            answers = paddle.empty([0, x.shape[-1]], x.dtype)
        returned = ranks.exchange(answers, received, sent)

        # An id that is too large went to no rank, but it has made `home` NaN.
        ones = paddle.ones_like(weights)
        routed = moe_expert_reduce(returned, ones, upload(trips.row_of_slot()), ids)
        return (home.astype("float32") + routed.astype("float32").reshape(x.shape)).astype(x.dtype)

    def _outgoing(self, x: Tensor, ids: Tensor, weights: Tensor, trips: Itinerary) -> Tensor:
        tensors, top_k = self._tensors, ids.shape[1]
        if not len(trips.token_of_row):
            return paddle.empty([0, row_bytes(x, top_k)], "uint8")
        packed = self.work.pack(as_rows(x), ids, weights)
        rows = paddle.gather(packed, tensors.upload(trips.token_of_row))
        if not self._destinations.replicas:
            return rows
        own_ids = tensors.upload(trips.ids_of_rows().view(np.uint8))
        return paddle.concat([own_ids, rows[:, own_ids.shape[1] :]], 1)
