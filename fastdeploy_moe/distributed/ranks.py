"""The collectives that a sharded layer needs, on whatever `paddle.distributed` runs."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import paddle
import paddle.distributed as dist

from .._bindings import Tensor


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

    @property
    def group(self) -> Any:
        return dist.get_group(self._id)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Replaces the tensor, on every rank, by its sum over the ranks."""
        if self.count > 1 and 0 not in tensor.shape:  # gloo refuses an empty tensor
            self._talk(dist.all_reduce, tensor)
        return tensor

    def gather(self, vector: Tensor, vectors: Tensor = None) -> Tensor:
        """All ranks' vectors, end to end, in `vectors` or in a new tensor."""
        if vectors is None:
            vectors = paddle.empty([self.count * vector.shape[0]], vector.dtype)
        self._talk(dist.all_gather, vectors, vector)
        return vectors

    def scatter(self, tensor: Tensor, parts: list[Tensor] | None, source: int) -> None:
        """Each rank's tensor gets its one of the `parts`, which only the source gives."""
        self._talk(dist.scatter, tensor, parts, src=self._members[source])

    def exchange_evenly(self, rows: Tensor) -> Tensor:
        sizes = [rows.shape[0] // self.count] * self.count
        return self.exchange(rows, sizes, sizes)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """All-to-all, which gloo lacks. The rows that leave and arrive are in order of rank."""
        # Earlier releases of Paddle raise on an empty part, so a spare row stands for each.
        if not all(sent):
            rows = _join(*(_pad(part, 1) for part in _split(rows, sent)))
        sizes = [max(size, 1) for size in received]
        arrived = paddle.empty([sum(sizes), rows.shape[1]], rows.dtype)
        self._talk(
            dist.alltoall_single,
            out_tensor=arrived,
            in_tensor=rows,
            in_split_sizes=[max(size, 1) for size in sent],
            out_split_sizes=sizes,
        )
        if all(received):
            return arrived
        ends = zip(received, accumulate(sizes), strict=True)
        return _join(*(arrived[end - size : end] for size, end in ends))

    def _talk(self, collective: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        try:
            collective(*arguments, **keywords, group=self.group)
        except (OSError, RuntimeError) as error:
            raise RuntimeError(
                f"rank {self.rank} could not reach the other ranks, one of which may have died or "
                f"stopped answering: {error}"
            ) from error


def _split(rows: Tensor, sizes: list[int]) -> list[Tensor]:
    return [rows[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _pad(rows: Tensor, count: int) -> Tensor:
    """To at least `count` rows."""
    missing = count - rows.shape[0]
    return _join(rows, paddle.zeros([missing, rows.shape[1]], rows.dtype)) if missing > 0 else rows


def _join(*parts: Tensor) -> Tensor:
    filled = [part for part in parts if part.shape[0]] or parts[:1]
    return paddle.concat(filled) if len(filled) > 1 else filled[0]
