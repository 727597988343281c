"""A call of a sharded layer on the CPU, where NumPy packs, unpacks and adds.

A collective leaves the caches cold, and after one each of Paddle's small ops takes tens of
microseconds. The messages are those of `work.py`, but every rank reads the stamps.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from .._arrays import Array
from .._bindings import Tensor
from .agreement import Call, Opening, announce, compare_stamps
from .calls import ExchangingCaller, SummingCaller
from .host_memory import Buffer, buffer, overwritten, values_of
from .itinerary import Itinerary
from .ranks import Ranks
from .work import STAMPS

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)

# Infinity and NaN are a token's own business, as they are in the kernels.
_quietly = np.errstate(all="ignore")


class Summing(SummingCaller):
    @_quietly
    def finish(self, x: Tensor, part: Tensor) -> Tensor:
        ranks, values = self._ranks, values_of(part)
        signature, size = self._signature(values), values.size
        stamp = zlib.crc32(np.ascontiguousarray(x.numpy()).data, signature) % STAMPS

        message, tensor = buffer("sum", (size + ranks.count,), _FLOAT32)
        total = message[:size].reshape(values.shape)
        total[...] = values
        message[size:] = 0
        message[size + ranks.rank] = stamp

        call = Call(Opening(True, message.size, True), signature, lambda: self._facts(x, stamp))
        announce(ranks, call)
        ranks.add_up(tensor)
        compare_stamps(ranks, call, message[size:].tolist())
        return overwritten(part, total.astype(values.dtype))


class _Exchange(ExchangingCaller):
    def _open(self, message: Buffer, x: Tensor, values: Array, top_k: int) -> Array:
        """Stamps a message of one record, and gathers all ranks'."""
        ranks, signature = self._ranks, self._signature(values, top_k)
        message.array["stamp"] = signature
        opening = Opening(False, message.array.nbytes, True)
        call = Call(opening, signature, lambda: self._facts(x, top_k))
        announce(ranks, call)
        messages, tensor = buffer("messages", (ranks.count,), message.array.dtype)
        ranks.gather(message.tensor, tensor)
        compare_stamps(ranks, call, messages["stamp"].tolist())
        return messages

    def _compute(self, parts: Sequence[Array], *, is_common: bool = False) -> Array:
        """This rank's experts on the rows of all parts."""
        count, tensors = sum(map(len, parts)), []
        for name in ("x", "ids", "weights"):
            columns = [part[name] for part in parts]
            array, tensor = buffer(name, (count, columns[0].shape[1]), columns[0].dtype)
            np.concatenate(columns, out=array)
            tensors.append(tensor)
        return values_of(self.work.experts(*tensors, is_common=is_common))


class FixedExchange(_Exchange):
    """With `max_tokens_per_rank`."""

    @_quietly
    def finish(self, x: Tensor, ids: Tensor, weights: Tensor, home: Tensor) -> Tensor:
        ranks, most, values = self._ranks, self._identity["max_tokens_per_rank"], values_of(x)
        routing, hidden = _routing(ids), values.shape[-1]
        tokens, top_k = routing.shape

        message = buffer("message", (1,), _message_type(top_k, hidden, values.dtype, most))
        if tokens < most:
            message.array.view(np.uint8).fill(0xFF)  # rows that name no expert
        _fill(message.array["rows"][0, :tokens], routing, values_of(weights), values)
        messages = self._open(message, x, values, top_k)

        answers = self._compute(list(messages["rows"]), is_common=True)
        traffic = [[most] * ranks.count] * ranks.count
        output = values_of(home).astype(_FLOAT32)
        for returned in _exchange(ranks, "answers", answers, traffic):
            output += returned[:tokens].astype(_FLOAT32).reshape(output.shape)
        return overwritten(home, output.astype(values.dtype))


class RoutedExchange(_Exchange):
    """For any number of tokens, which go only where they are needed."""

    @_quietly
    def finish(self, x: Tensor, ids: Tensor, weights: Tensor, home: Tensor) -> Tensor:
        ranks, routing, values = self._ranks, _routing(ids), values_of(x)
        top_k, hidden = routing.shape[1], values.shape[-1]
        destinations = self._destinations.of(routing, self._local.batch_invariant)
        trips = Itinerary(routing, destinations, ranks.count)

        message = buffer("message", (1,), _counts_type(ranks.count))
        message.array["rows"] = trips.rows_per_rank
        counts = self._open(message, x, values, top_k)["rows"]

        tokens = trips.token_of_row
        rows = np.empty(len(tokens), _row_type(top_k, hidden, values.dtype))
        sent_x = values.reshape(-1, hidden).take(tokens, 0)
        _fill(rows, trips.ids_of_rows(), values_of(weights).take(tokens, 0), sent_x)
        answers = self._compute(_exchange(ranks, "rows", rows, counts.tolist()))
        returned = _exchange(ranks, "answers", answers, counts.T.tolist())

        output = values_of(home).astype(_FLOAT32).reshape(-1, hidden)
        for own, part in zip(_split(tokens, trips.rows_per_rank), returned, strict=True):
            output[own] += part.astype(_FLOAT32)
        return overwritten(home, output.astype(values.dtype).reshape(values.shape))


@functools.cache
def _row_type(top_k: int, hidden: int, dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(
        [("ids", _INT32, (top_k,)), ("weights", _FLOAT32, (top_k,)), ("x", dtype, (hidden,))]
    )


@functools.cache
def _message_type(top_k: int, hidden: int, dtype: np.dtype[Any], rows: int) -> np.dtype[Any]:
    return np.dtype([("stamp", _INT32), ("rows", _row_type(top_k, hidden, dtype), (rows,))])


@functools.cache
def _counts_type(ranks: int) -> np.dtype[Any]:
    return np.dtype([("stamp", _INT32), ("rows", _INT32, (ranks,))])


def _routing(topk_idx: Tensor) -> Array:
    """An op has refused ids that are too large, but a negative one must stay so in 32 bits."""
    ids: Array = topk_idx.numpy()
    return ids if ids.dtype == _INT32 else ids.clip(-1).astype(_INT32)


def _fill(rows: Array, ids: Array, weights: Array, x: Array) -> None:
    rows["ids"], rows["weights"], rows["x"] = ids, weights, x.reshape(-1, x.shape[-1])


def _split(rows: Array, sizes: list[int]) -> list[Array]:
    return [rows[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _exchange(ranks: Ranks, role: str, rows: Array, traffic: list[list[int]]) -> list[Array]:
    """All-to-all: rank a sends traffic[a][b] of its rows to rank b. Gives each rank's to this one.

    gloo has no such collective, and its send and recv cannot make one. Paddle matches them by how
    many operations each side has made in the group, so a transfer between two ranks puts them out
    of step with a third. A scatter keeps all in step, but its parts are padded to one size.
    """
    rank = ranks.rank
    parts, arrived = _split(rows, traffic[rank]), []
    for source, sent in enumerate(traffic):
        landed = rows[:0]
        if longest := max(sent[:source] + sent[source + 1 :]):
            shape = longest, *rows.shape[1:]
            landed, tensor = buffer(f"{role} from {source}", shape, rows.dtype)
            padded = None
            if source == rank:
                padded = [
                    tensor if to == rank else _padded(f"{role} to {to}", part, shape)
                    for to, part in enumerate(parts)
                ]
            ranks.scatter(tensor, padded, source)
        arrived.append(parts[rank] if source == rank else landed[: sent[rank]])
    return arrived


def _padded(role: str, rows: Array, shape: tuple[int, ...]) -> Tensor:
    array, tensor = buffer(role, shape, rows.dtype)
    as_bytes = array.view(np.uint8).ravel()  # NumPy would copy records a field at a time
    as_bytes[: rows.nbytes] = rows.view(np.uint8).ravel()
    as_bytes[rows.nbytes :] = 0
    return tensor
