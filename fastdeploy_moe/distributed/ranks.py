"""The collectives that a sharded layer needs, on whatever `paddle.distributed` runs."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from .._arrays import Array
from .._bindings import Tensor

# Reports have one size, so that ranks which are out of step can still tell each other so.
_REPORT_BYTES = 4096
_BYTES_PER_COUNT = 16
_LONGEST_FACT = 120
_LONGEST_ERROR = 600


@dataclass
class Report:
    """What a rank tells the others before any tensor moves."""

    facts: dict[str, Any]  # must be the same on every rank
    rows_to_send: list[int] = field(default_factory=list)
    traffic: Array = field(init=False)  # afterwards, every rank's rows_to_send


class Ranks:
    """A process group, held by its id so that a layer can be copied and pickled."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not isinstance(group, dist.communication.group.Group):
            raise TypeError(
                f"group must be a paddle.distributed group or None, but is {type(group).__name__}"
            )
        if group is None and dist.get_world_size() > 1 and not dist.is_initialized():
            raise RuntimeError(
                "call paddle.distributed.init_parallel_env() before sharding a layer"
            )
        self._id = 0 if group is None else group.id
        self._members = list(range(dist.get_world_size()) if group is None else group.ranks)
        if dist.get_rank() not in self._members:
            raise ValueError(
                f"group must include this process, rank {dist.get_rank()}, but has {self._members}"
            )

    @property
    def rank(self) -> int:
        return self._members.index(dist.get_rank())

    @property
    def count(self) -> int:
        return len(self._members)

    @contextlib.contextmanager
    def agreeing(self, action: str) -> Iterator[Report]:
        """The block runs on every rank. If it fails on one, or their facts differ, all raise."""
        report = Report({"what to do": action})
        try:
            yield report
        except Exception as error:
            text = f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]
            self._gather({"error": text.encode("ascii", "replace").decode()})
            raise
        facts = {name: ascii(fact)[:_LONGEST_FACT] for name, fact in report.facts.items()}
        messages = self._gather({"facts": facts, "rows": report.rows_to_send})
        for rank, message in enumerate(messages):
            if "error" in message:
                raise RuntimeError(f"rank {rank} could not {action}: {message['error']}")
        for name in facts:
            seen = [message["facts"].get(name) for message in messages]
            if other := next((rank for rank, fact in enumerate(seen) if fact != seen[0]), 0):
                raise ValueError(
                    f"the ranks disagree about {name}: rank 0 has {seen[0]}, "
                    f"but rank {other} has {seen[other]}"
                )
        report.traffic = np.array([message["rows"] for message in messages])

    def add_up(self, tensor: Tensor) -> None:
        """Replaces the tensor, on every rank, by its sum over the ranks."""
        if self.count > 1 and tensor.size:  # gloo refuses an empty tensor
            with self._talking() as group:
                dist.all_reduce(tensor, group=group)

    def exchange(self, rows: Tensor, traffic: Array) -> Tensor:
        """All-to-all: rank a sends `traffic[a,b]` rows to rank b. Rows are in order of rank."""
        if self.count == 1:
            return rows
        sent = traffic[self.rank].tolist()
        parts = [rows[end - size : end] for size, end in zip(sent, accumulate(sent), strict=True)]
        with self._talking() as group:
            if group.backend == "GLOO":
                return self._scatter_in_turn(group, parts, traffic)
            return self._all_to_all(group, rows, parts, traffic[:, self.rank].tolist())

    def _scatter_in_turn(self, group: Any, parts: list[Tensor], traffic: Array) -> Tensor:
        """gloo has no all-to-all, and its send and recv cannot make one.

        Paddle matches them by how many operations each side has made in the group, so a transfer
        between two ranks puts them out of step with a third. A scatter keeps all ranks in step,
        at the price of padding its parts to one size.
        """
        like, arrived = parts[self.rank], []
        for source, member in enumerate(self._members):
            longest = int(np.delete(traffic[source], source).max())
            buffer, padded = _blank_rows(longest, like), None
            if source == self.rank:
                padded = [
                    buffer if part is like else _join(part, buffer[part.shape[0] :])
                    for part in parts
                ]
            if longest:
                dist.scatter(buffer, padded, src=member, group=group)
            arrived.append(
                like if source == self.rank else buffer[: int(traffic[source, self.rank])]
            )
        return _join(*arrived)

    def _all_to_all(
        self, group: Any, rows: Tensor, parts: list[Tensor], received: list[int]
    ) -> Tensor:
        # Earlier releases of Paddle raise on an empty part, so a spare row stands for each.
        if not all(part.shape[0] for part in parts):
            parts = [part if part.shape[0] else _blank_rows(1, rows) for part in parts]
            rows = _join(*parts)
        sizes = [max(size, 1) for size in received]
        arrived = paddle.empty([sum(sizes), rows.shape[1]], rows.dtype)
        dist.alltoall_single(
            out_tensor=arrived,
            in_tensor=rows,
            in_split_sizes=[part.shape[0] for part in parts],
            out_split_sizes=sizes,
            group=group,
        )
        if all(received):
            return arrived
        ends = zip(received, accumulate(sizes), strict=True)
        return _join(*(arrived[end - size : end] for size, end in ends))

    def _gather(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        if self.count == 1:
            return [message]
        text = json.dumps(message).encode().ljust(_REPORT_BYTES + _BYTES_PER_COUNT * self.count)
        texts: list[Tensor] = []
        with self._talking() as group:
            dist.all_gather(texts, paddle.to_tensor(np.frombuffer(text, np.uint8)), group=group)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    @contextlib.contextmanager
    def _talking(self) -> Iterator[Any]:
        group = dist.get_group(self._id)
        try:
            yield group
        except (OSError, RuntimeError) as error:
            raise RuntimeError(
                f"rank {self.rank} could not reach the other ranks, one of which may have died or "
                f"stopped answering: {error}"
            ) from error


def _blank_rows(count: int, like: Tensor) -> Tensor:
    return paddle.zeros([count, like.shape[1]], like.dtype)


def _join(*parts: Tensor) -> Tensor:
    filled = [part for part in parts if part.shape[0]]
    return paddle.concat(filled) if filled else parts[0]
