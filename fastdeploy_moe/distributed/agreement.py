"""How the ranks of a group find out that they disagree, at no cost to a steady call.

A collective hangs or corrupts memory if the ranks give it different sizes, and to compare sizes
first would take a collective more and a wait for the device. So the ranks remember how the group's
last call opened, and whatever a rank does next, it starts with that very collective:

- A rank whose call opens in the same way sends its data, with a stamp of 0 or more.
- Any other rank sends a blank message with a negative stamp, and reads what the others sent.

If all want the same new opening, that becomes the group's. Otherwise they exchange reports, from
which each makes an error. But ranks on a GPU do not read the stamps of a steady call. Those go on,
and get NaN; the rank that broke step sees their call to its end, and raises alone.
"""

from __future__ import annotations

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle

from .._bindings import Tensor
from ..layer.weights import to_tensor
from .ranks import Ranks
from .work import STAMP_BYTES

Facts = dict[str, Any]  # what must be the same on every rank, by the names that errors use

_REPORT_BYTES = 8192
_LONGEST_FACT = 120
_LONGEST_ERROR = 600
_ASKS_FOR_REPORTS = -1  # a stamp. Those below it stand for new openings.


class Opening(NamedTuple):
    """The first collective of a call."""

    is_sum: bool  # an all-reduce of float32 that ends in the stamps, or an all-gather of bytes
    size: int
    is_read: bool  # whether every rank compares the stamps on the host
    answers: tuple[int, int, Any] | None = None  # rows a rank, H and dtype of a fixed all-to-all


class Call(NamedTuple):
    opening: Opening
    signature: int  # a checksum of the facts that the host knows, which decide the opening
    facts: Callable[[], Facts]  # which may wait for the device


_last_openings: weakref.WeakKeyDictionary[Any, Opening] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def agreeing(ranks: Ranks, action: str) -> Iterator[Facts]:
    """The block runs on every rank. If it fails on one, or their facts differ, all raise."""
    facts = {"what to do": action}
    try:
        yield facts
    except Exception as error:
        report_failure(ranks, error)
        raise
    if ranks.count > 1:
        _break_step(ranks, _ASKS_FOR_REPORTS, action)
        _compare(ranks, facts)


def report_failure(ranks: Ranks, error: Exception) -> None:
    """For a rank that will not reach the collective at which the others wait."""
    if ranks.count > 1:
        text = f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]
        with contextlib.suppress(_OthersWentOnError):
            _break_step(ranks, _ASKS_FOR_REPORTS, "report an error")
            _gather_reports(ranks, {"error": text.encode("ascii", "replace").decode()})


def announce(ranks: Ranks, call: Call) -> None:
    """Comes before a call's opening collective. In a steady call it sends nothing."""
    group = ranks.group
    if call.opening != _last_openings.get(group):
        stamps = _break_step(ranks, _ASKS_FOR_REPORTS - 1 - call.signature, "make another call")
        if len(set(stamps)) != 1:
            _compare(ranks, call.facts())
        _last_openings[group] = call.opening


def compare_stamps(ranks: Ranks, call: Call, stamps: list[int]) -> None:
    if len(set(stamps)) > 1:
        if call.opening.is_read:
            _compare(ranks, call.facts())
        else:
            _send_blank_answers(ranks, call.opening)
        raise ValueError("the ranks disagree about x or about the layer, or one of them has failed")


def open_call(ranks: Ranks, call: Call, message: Tensor, reads: bool) -> Tensor:
    """Makes the opening collective on a GPU, where a layer's first call `reads` the stamps."""
    announce(ranks, call)
    received = _send(ranks, call.opening, message)
    if reads:
        compare_stamps(ranks, call, _stamps(ranks, call.opening, received))
    return received


class _OthersWentOnError(ValueError):
    """The other ranks have not read the stamps, so they will send no reports."""


def _break_step(ranks: Ranks, stamp: int, action: str) -> list[int]:
    """Meets the others in the group's last opening, if it had one, and returns their stamps."""
    opening = _last_openings.get(ranks.group)
    if opening is None:
        return []
    blank = np.zeros(opening.size, np.float32 if opening.is_sum else np.uint8)
    if opening.is_sum:
        blank[ranks.rank - ranks.count] = stamp
    else:
        blank[STAMP_BYTES:] = 0xFF  # rows that name no expert
        blank[:STAMP_BYTES].view(np.int32)[0] = stamp
    stamps = _stamps(ranks, opening, _send(ranks, opening, to_tensor(blank)))
    if not opening.is_read and max(stamps) >= 0:
        _send_blank_answers(ranks, opening)
        raise _OthersWentOnError(
            f"the ranks disagree: rank {ranks.rank} was to {action}, but rank {np.argmax(stamps)} "
            "has made a call like the last one, and gets NaN"
        )
    return stamps


def _send(ranks: Ranks, opening: Opening, message: Tensor) -> Tensor:
    return ranks.add_up(message) if opening.is_sum else ranks.gather(message)


def _send_blank_answers(ranks: Ranks, opening: Opening) -> None:
    if opening.answers:
        rows, hidden, dtype = opening.answers
        ranks.exchange_evenly(paddle.zeros([ranks.count * rows, hidden], dtype))


def _stamps(ranks: Ranks, opening: Opening, received: Tensor) -> list[int]:
    if opening.is_sum:
        stamps = received[-ranks.count :].numpy()
    else:
        stamps = received.numpy().reshape(ranks.count, -1)[:, :STAMP_BYTES].view(np.int32)
    return list(stamps.ravel().tolist())


def _compare(ranks: Ranks, facts: Facts) -> None:
    texts = {name: ascii(fact)[:_LONGEST_FACT] for name, fact in facts.items()}
    reports = _gather_reports(ranks, {"facts": texts})
    for rank, report in enumerate(reports):
        if "error" in report:
            raise RuntimeError(f"rank {rank} could not {facts['what to do']}: {report['error']}")
    for name in texts:
        seen = [report["facts"].get(name) for report in reports]
        if other := next((rank for rank, fact in enumerate(seen) if fact != seen[0]), 0):
            raise ValueError(
                f"the ranks disagree about {name}: rank 0 has {seen[0]}, "
                f"but rank {other} has {seen[other]}"
            )


def _gather_reports(ranks: Ranks, report: dict[str, Any]) -> list[dict[str, Any]]:
    text = np.frombuffer(json.dumps(report).encode().ljust(_REPORT_BYTES), np.uint8)
    texts = ranks.gather(to_tensor(text)).numpy().reshape(ranks.count, -1)
    return [json.loads(text.tobytes()) for text in texts]
