"""A call of a sharded layer in Paddle: each mode's work, with the collectives in between."""

from __future__ import annotations

import functools
import zlib
from typing import Any

import numpy as np
import paddle

from .._bindings import Tensor
from ..config import dtype_name
from ..layer import FusedMoE
from ..layer.weights import to_tensor
from ..ops import moe_expert_reduce
from .agreement import Call, Facts, Opening, open_call
from .itinerary import Destinations, Itinerary
from .ranks import Ranks
from .shards import Shard
from .tensors import Tensors, as_rows
from .work import STAMPS, ExchangedWork, SummedWork, row_bytes

_tensors_by_device: dict[str, Tensors] = {}
_dtype_name = functools.cache(dtype_name)


def is_free_to_read(place: Any) -> bool:
    return bool(place.is_cpu_place())


class Caller:
    """Calls one layer, for as long as it has this identity and stays on its device.

    A mode is a pair of methods. `prepare` is what a rank does alone, and what may fail on it alone.
    `finish` makes the collectives.
    """

    def __init__(self, local: FusedMoE, shard: Shard, ranks: Ranks, identity: Facts) -> None:
        self._local, self._ranks = local, ranks
        self._identity: Facts = {"what to do": f"call a layer in mode {shard.mode}"} | identity
        self._checksum = zlib.crc32(ascii(self._identity).encode())
        place = local.expert_map.place
        self.device, self._reads, self._is_first = str(place), is_free_to_read(place), True
        tensors = Tensors(paddle, functools.partial(to_tensor, place=place))
        self._tensors = _tensors_by_device.setdefault(self.device, tensors)

    def _signature(self, facts: Facts) -> int:
        return zlib.crc32(repr([*facts.values()]).encode(), self._checksum) % STAMPS

    def _open(self, call: Call, message: Tensor) -> Tensor:
        received = open_call(self._ranks, call, message, self._is_first)
        self._is_first = False
        return received


class SummingCaller(Caller):
    def __init__(self, local: FusedMoE, shard: Shard, ranks: Ranks, identity: Facts) -> None:
        super().__init__(local, shard, ranks, identity)
        self.work = SummedWork(self._tensors, local, shard, ranks.count)

    def prepare(self, x: Tensor, topk_idx: Tensor, topk_weight: Tensor) -> tuple[Tensor, ...]:
        return x, self.work.part(x, topk_idx, topk_weight)

    def finish(self, x: Tensor, part: Tensor) -> Tensor:
        facts = {"x's shape": list(part.shape), "x's dtype": _dtype_name(part.dtype)}
        signature = self._signature(facts)
        if self._reads:  # one pass, where the device's checksum takes a dozen ops
            stamp: Any = zlib.crc32(np.ascontiguousarray(x.numpy()).data, signature) % STAMPS
        else:
            stamp = self.work.stamp(x, signature)
        message = self.work.message(part, stamp)
        call = Call(
            Opening(True, message.shape[0], self._reads),
            signature,
            lambda: self._identity | facts | {"x's values (a checksum)": int(stamp)},
        )
        return self.work.output(self._open(call, message), part, self._reads)


class UncheckedCaller(SummingCaller):
    def finish(self, x: Tensor, part: Tensor) -> Tensor:
        return self._ranks.add_up(part.astype("float32")).astype(part.dtype)


class ExchangingCaller(Caller):
    def __init__(self, local: FusedMoE, shard: Shard, ranks: Ranks, identity: Facts) -> None:
        super().__init__(local, shard, ranks, identity)
        self.work = ExchangedWork(self._tensors, local, shard, ranks.count)
        self._destinations = Destinations(shard)

    def prepare(self, x: Tensor, topk_idx: Tensor, topk_weight: Tensor) -> tuple[Tensor, ...]:
        return x, *self.work.start(self._local._as_input(x), topk_idx, topk_weight)

    def _facts(self, x: Tensor, ids: Tensor) -> Facts:
        return {"x's dtype": _dtype_name(x.dtype), "the experts a token": ids.shape[1]}


class FixedCaller(ExchangingCaller):
    """All-to-all mode with `max_tokens_per_rank`."""

    def finish(self, x: Tensor, ids: Tensor, weights: Tensor, home: Tensor) -> Tensor:
        work, facts, most = self.work, self._facts(x, ids), self._identity["max_tokens_per_rank"]
        signature = self._signature(facts)
        message = work.message(x, ids, weights, most, signature)
        opening = Opening(False, message.shape[0], self._reads, (most, x.shape[-1], x.dtype))
        messages = self._open(Call(opening, signature, lambda: self._identity | facts), message)
        answers = self._ranks.exchange_evenly(work.answers(messages, x, ids.shape[1]))
        return work.output(messages, answers, home, self._reads)


class RoutingCaller(ExchangingCaller):
    """All-to-all mode for any number of tokens, which go only where they are needed."""

    def finish(self, x: Tensor, ids: Tensor, weights: Tensor, home: Tensor) -> Tensor:
        work, ranks, upload, facts = (
            self.work,
            self._ranks,
            self._tensors.upload,
            self._facts(x, ids),
        )
        routing, signature = ids.numpy(), self._signature(facts)
        destinations = self._destinations.of(routing, self._local.batch_invariant)
        trips = Itinerary(routing, destinations, ranks.count)

        counts = np.array([signature, *trips.rows_per_rank], np.int32).view(np.uint8)
        call = Call(Opening(False, counts.size, True), signature, lambda: self._identity | facts)
        all_counts = self._open(call, upload(counts)).numpy()
        traffic = all_counts.view(np.int32).reshape(ranks.count, -1)[:, 1:]

        arrived = ranks.exchange(self._outgoing(x, ids, weights, trips), traffic.tolist())
        if arrived.shape[0]:
            answers = work.compute(arrived, x, ids.shape[1])
        else:
            answers = paddle.empty([0, x.shape[-1]], x.dtype)
        returned = ranks.exchange(answers, traffic.T.tolist())

        # An id that is too large went to no rank, but on a GPU it has made `home` NaN.
        ones = paddle.ones_like(weights)
        routed = moe_expert_reduce(returned, ones, upload(trips.row_of_slot), ids)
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
