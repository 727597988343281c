"""What one rank computes between the collectives of a call, in Paddle or in PyTorch.

Nothing here reads a tensor on the host, so after one call a CUDA graph can hold it. On the CPU,
`cpu_calls.py` takes over the messages and the outputs.

Each message carries its rank's stamp, a number that sums up the layer and the call. If the stamps
differ, the ranks do not belong together, and the output must not pass for an answer.
"""

from __future__ import annotations

import math
from typing import Protocol

from .._bindings import Tensor
from .shards import Shard
from .tensors import Tensors, as_rows, count_tokens

STAMPS = 2**24 - 3  # how many there are: a prime, and all below it are exact in float32
STAMP_BYTES = 4


class LocalLayer(Protocol):
    """The ops on one rank's weights, as `FusedMoE` has them."""

    @property
    def expert_map(self) -> Tensor: ...
    @property
    def batch_invariant(self) -> bool: ...
    def route(self, x: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, topk_idx: Tensor, topk_weight: Tensor) -> Tensor: ...
    def _shared_output(self, x: Tensor) -> Tensor: ...
    def _routed_output(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weight: Tensor,
        expert_map: Tensor,
        shared: Tensor,
        /,
    ) -> Tensor: ...


class Work:
    """What the modes have in common."""

    def __init__(self, tensors: Tensors, local: LocalLayer, shard: Shard, ranks: int) -> None:
        self.tensors, self.framework, self.local = tensors, tensors.framework, local
        self.rank, self.ranks = shard.rank, ranks
        self._nowhere = (-1,) * shard.config.num_experts
        self._own_place = tuple(rank == shard.rank for rank in range(ranks))
        # For each expert here that has replicas: its id, their number, and which turn is ours.
        self._replicas = [
            (((expert,),), ((len(holders),),), ((holders.index(shard.rank),),))
            for expert, holders in shard.replicas.items()
            if shard.rank in holders
        ]

    def own_slots(self, topk_idx: Tensor) -> Tensor:
        """topk_idx with -1 where another replica computes the slot. All ranks give the same ids.

        The replicas take an expert's slots in turn, so their loads differ by one at most.
        """
        tensors, framework = self.tensors, self.framework
        # The op that comes next names what is wrong with ids that are no matrix.
        if not self._replicas or getattr(topk_idx, "ndim", 0) < 2 or 0 in topk_idx.shape:
            return topk_idx
        experts, copies, own_turns = (
            tensors.constant(column, "int64") for column in zip(*self._replicas, strict=True)
        )
        ids = as_rows(topk_idx)
        chosen = tensors.cast(ids, framework.int64) == experts  # [replicated experts,T,k]
        if self.local.batch_invariant:  # then a token's replica must not depend on its neighbours
            turns = tensors.constant(tuple(range(ids.shape[1])), "int64")
        else:
            counted = tensors.cast(chosen, framework.int64).reshape([chosen.shape[0], -1])
            turns = counted.cumsum(1).reshape(chosen.shape)
        elsewhere = (chosen & (turns % copies != own_turns)).any(0)
        return framework.where(elsewhere, framework.full_like(ids, -1), ids).reshape(topk_idx.shape)

    def nan_unless_equal(self, stamps: Tensor, output: Tensor) -> Tensor:
        """Of a float32 output, for a device that cannot raise an error without being waited for."""
        agreed = (stamps == stamps[:1]).all(0, True)
        one, nan = (self.tensors.constant((value,), "float32") for value in (1, math.nan))
        return output * self.framework.where(agreed, one, nan)


class SummedWork(Work):
    """The modes "expert" and "tensor": part, stamp, message, all-reduce, output."""

    def part(self, x: Tensor, topk_idx: Tensor = None, topk_weight: Tensor = None) -> Tensor:
        """This rank's term of the sum, like x."""
        if self._replicas and topk_idx is None and topk_weight is None:
            topk_idx, topk_weight = self.local.route(x)
        return self.local.forward(x, self.own_slots(topk_idx), topk_weight)

    def stamp(self, x: Tensor, signature: int) -> Tensor | int:
        """Adds the values of x to the host's `signature` of the layer and the call."""
        if not count_tokens(x):
            return signature
        stamp = (self.tensors.checksum(x) + signature) % STAMPS
        return self.tensors.cast(stamp, self.framework.float32)

    def message(self, part: Tensor, stamp: Tensor | int) -> Tensor:
        """The part, and then a place for each rank's stamp, of which this rank fills its own.

        It is float32, since a 16-bit sum would be rounded once for each rank.
        """
        stamps = self.tensors.constant(self._own_place, "float32") * stamp
        if not count_tokens(part):
            return stamps
        values = self.tensors.cast(part, self.framework.float32).flatten()
        return self.framework.concat([values, stamps])

    def output(self, total: Tensor, part: Tensor) -> Tensor:
        """From the sum of all messages."""
        if not count_tokens(part):
            return part
        output = self.nan_unless_equal(total[-self.ranks :], total[: -self.ranks])
        return self.tensors.cast(output, part.dtype).reshape(part.shape)


class ExchangedWork(Work):
    """The mode "all_to_all", in which a token travels as one row of bytes.

    With a most tokens a rank: start, message, all-gather, answers, all-to-all, output. Any rank may
    need all of another's tokens, so parts of a fixed size are no smaller than the whole batch.
    """

    def start(
        self, x: Tensor, topk_idx: Tensor = None, topk_weight: Tensor = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The routing, and the part of the output that stays at home."""
        local = self.local
        if topk_idx is None and topk_weight is None:
            topk_idx, topk_weight = local.route(x)
        # With no expert mapped, the op gives the shared expert's output or zeros. It also checks
        # the arguments here at their source, before another rank could trip on them.
        nowhere = self.tensors.constant(self._nowhere, "int32")
        home = local._routed_output(x, topk_idx, topk_weight, nowhere, local._shared_output(x))
        return as_rows(topk_idx), as_rows(topk_weight), home

    def pack(self, x: Tensor, topk_idx: Tensor, topk_weight: Tensor) -> Tensor:
        cast, framework = self.tensors.cast, self.framework
        if topk_idx.dtype != framework.int32:  # an id that is too large must stay so
            topk_idx = cast(topk_idx.clip(-1, len(self._nowhere)), framework.int32)
        return self.tensors.join_columns([topk_idx, cast(topk_weight, framework.float32), x])

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, *, is_common: bool) -> Tensor:
        """This rank's experts on rows that have arrived. `is_common`: all ranks have these rows."""
        ids = self.own_slots(ids) if is_common else ids
        return self.local._routed_output(x, ids, weights, self.local.expert_map, None)

    def compute(self, rows: Tensor, like: Tensor, top_k: int, *, is_common: bool = False) -> Tensor:
        """`experts`, on packed rows."""
        columns, framework = self.tensors.columns, self.framework
        ids = columns(rows, 0, 4 * top_k, framework.int32)
        weights = columns(rows, 4 * top_k, 8 * top_k, framework.float32)
        x = columns(rows, 8 * top_k, rows.shape[1], like.dtype)
        return self.experts(x, ids, weights, is_common=is_common).detach()

    def message(
        self, x: Tensor, topk_idx: Tensor, topk_weight: Tensor, max_tokens: int, signature: int
    ) -> Tensor:
        """The stamp, the tokens, and rows that name no expert to make up `max_tokens`."""
        tensors, tokens = self.tensors, count_tokens(x)
        parts = [(tensors.constant((0,), "int32") + signature).view(self.framework.uint8)]
        if tokens:
            parts.append(self.pack(as_rows(x), topk_idx, topk_weight).flatten())
        if tokens < max_tokens:
            size = row_bytes(x, topk_idx.shape[1])
            parts.append(tensors.blank(max_tokens * size)[tokens * size :])
        return self.framework.concat(parts)

    def answers(self, messages: Tensor, like: Tensor, top_k: int) -> Tensor:
        """From all ranks' messages, end to end: `max_tokens` rows for each rank in turn."""
        rows = messages.reshape([self.ranks, -1])[:, STAMP_BYTES:].contiguous()
        return self.compute(rows.reshape([-1, row_bytes(like, top_k)]), like, top_k, is_common=True)

    def output(self, messages: Tensor, answers: Tensor, home: Tensor) -> Tensor:
        """From each rank's answers to this one."""
        tensors, float32, tokens = self.tensors, self.framework.float32, count_tokens(home)
        if not tokens:
            return home
        routed = tensors.cast(answers, float32).reshape([self.ranks, -1, home.shape[-1]]).sum(0)
        output = tensors.cast(home, float32) + routed[:tokens].reshape(home.shape)
        by_rank = messages.reshape([self.ranks, -1])
        stamps = tensors.columns(by_rank, 0, STAMP_BYTES, self.framework.int32)
        return tensors.cast(self.nan_unless_equal(stamps.flatten(), output), home.dtype)


def row_bytes(x: Tensor, top_k: int) -> int:
    return int(8 * top_k + x.shape[-1] * x.element_size())
