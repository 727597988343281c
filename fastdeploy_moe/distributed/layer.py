"""`ShardedMoE`: one rank's share of a `FusedMoE`, called like the whole."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import numpy as np
import paddle

from .. import checkpoints
from .._arrays import Array
from .._bindings import Tensor
from .._bindings.paddle_private import keep_failed_program
from .._weights import PinnedWeight, to_array, to_tensor
from ..config import ROUTER_PARAMETERS, LayerConfig, dtype_name
from ..layer import FusedMoE
from ..layer.quantization import INTEGER_METHODS, check_method
from ..ops import moe_expert_reduce
from ..shares import Share, group_size_of
from .itinerary import Itinerary
from .ranks import Ranks, Report


class ShardedMoE(FusedMoE):
    """Made by `FusedMoE.shard` or `from_pretrained`. All ranks of the group call it together.

    The sizes and options are the whole layer's, and `share` says which part is here.
    """

    share: Share
    # In the modes "expert" and "tensor", False saves a small all-gather and a wait for the device
    # on each call, but ranks that disagree about x then hang or get a wrong sum.
    check_ranks = True

    def __init__(
        self,
        layer: FusedMoE,
        group: Any = None,
        *,
        mode: str = "expert",
        placement: Sequence[int] | None = None,
    ) -> None:
        ranks = Ranks(group)
        with ranks.agreeing("shard a layer") as report:
            if isinstance(layer, ShardedMoE):
                raise ValueError("this layer is already sharded")
            config, method = layer.config, layer.quant_method
            whole = {name: weight.detach() for name, weight in layer.named_parameters()}
            group_size = group_size_of(config, whole) if method in INTEGER_METHODS else -1
            share = Share.of(config, ranks.rank, ranks.count, mode, placement, method, group_size)
            self._configure(config, method)
            self._hold(_copy_share(share, whole, method))
            self._join(ranks, share)
            report.facts.update(self._identity(), group_size=group_size)

    @classmethod
    def _load(
        cls,
        source: str | os.PathLike[str],
        index: int,
        revision: str | None,
        dtype: Any,
        group: Any,
        mode: str,
        placement: Sequence[int] | None,
    ) -> ShardedMoE:
        ranks = Ranks(group)
        with ranks.agreeing("load a layer") as report:
            block = checkpoints.Block(source, index, revision)
            declared = block.formats.routed
            share = Share.of(block.config, ranks.rank, ranks.count, mode, placement, declared)
            arrays = block.read(dtype_name(dtype), share)
            held = {name: arrays[name] for name in filter(share.holds, arrays)}
            layer = cast(ShardedMoE, cls._from_checkpoint(block.config, held))
            layer._join(ranks, share)
            report.facts.update(layer._identity())
        return layer

    def quantize(self, quant_method: str, *, group_size: int = -1) -> ShardedMoE:
        with self._ranks.agreeing("quantise a layer") as report:
            report.facts.update(quant_method=quant_method, group_size=group_size)
            share = self.share
            local_sizes = dataclasses.replace(
                self.config,
                moe_intermediate_size=len(share.width),
                shared_intermediate_size=len(share.shared_width),
            )
            _check_share(local_sizes, quant_method, group_size)
            layer = cast(ShardedMoE, super().quantize(quant_method, group_size=group_size))
            layer._join(self._ranks, share)
        return layer

    def forward(
        self, x: Tensor, topk_idx: Tensor | None = None, topk_weight: Tensor | None = None
    ) -> Tensor:
        if not paddle.in_dynamic_mode():
            keep_failed_program()
            raise RuntimeError("a sharded layer runs only eagerly: export the whole layer instead")
        if self.share.mode == "all_to_all":
            return self._send_tokens_to_experts(x, topk_idx, topk_weight)

        checking = self._agreeing_on_call() if self.check_ranks else nullcontext(Report({}))
        with checking as report:
            part = super().forward(x, topk_idx, topk_weight)
            report.facts.update({"x's shape": list(part.shape), "x's dtype": part.dtype})
        # A 16-bit sum would be rounded once for each rank.
        total = part.astype("float32")
        self._ranks.add_up(total)
        return total.astype(part.dtype)

    def expert_load(self, topk_idx: Tensor) -> Tensor:
        """In all-to-all mode the counts are of all the ranks' tokens, so every rank must ask."""
        if self.share.mode != "all_to_all":
            return super().expert_load(topk_idx)
        with self._ranks.agreeing("count the load"):
            load = super().expert_load(topk_idx)
        self._ranks.add_up(load)
        return load

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.share.mode!r}, rank={self.share.rank}"

    def _join(self, ranks: Ranks, share: Share) -> None:
        self._ranks, self.share = ranks, share
        # Parameters, so that they follow the layer to its device. The rank is in the state dict
        # to tell one share's weights from another's, whose shapes may be the same.
        self.expert_map = PinnedWeight.holding(to_tensor(share.expert_map))
        self.share_rank = PinnedWeight.holding(to_tensor(np.array([share.rank], np.int32)))

    def _identity(self) -> dict[str, Any]:
        """What shows that the ranks hold shares of one layer."""
        routers = [getattr(self, name) for name in ROUTER_PARAMETERS]
        return {
            **dataclasses.asdict(self.config),
            "quant_method": self.quant_method,
            "the weights' dtype": self.down_proj_weight.dtype,
            "mode": self.share.mode,
            "placement (a checksum)": zlib.crc32(repr(self.share.owners).encode()),
            "the router's weights (checksums)": [
                zlib.crc32(to_array(weight).data) for weight in routers if weight is not None
            ],
        }

    @contextmanager
    def _agreeing_on_call(self) -> Iterator[Report]:
        with self._ranks.agreeing(f"call a layer in mode {self.share.mode}") as report:
            for holder in (self.share.rank, self.share_rank.item()):
                if holder != self._ranks.rank:
                    raise ValueError(f"rank {self._ranks.rank} holds the share of rank {holder}")
            report.facts.update(hidden_size=self.hidden_size, num_experts=self.num_experts)
            yield report

    def _send_tokens_to_experts(self, x: Tensor, topk_idx: Tensor, topk_weight: Tensor) -> Tensor:
        with self._agreeing_on_call() as report:
            if topk_idx is None and topk_weight is None:
                topk_idx, topk_weight = self.route(x)
            x = self._as_input(x)
            # With no expert mapped, the op gives the shared expert's output or zeros. It also
            # checks the arguments here at their source, before another rank could trip on them.
            nowhere = paddle.full_like(self.expert_map, -1)
            home = self._routed_experts(x, topk_idx, topk_weight, self._shared_expert(x), nowhere)
            rows, ids, weights = (t.reshape([-1, t.shape[-1]]) for t in (x, topk_idx, topk_weight))
            trips = Itinerary(ids.numpy(), self.share.owners or (), self._ranks.count)
            outgoing = [
                _take_rows(tensor, trips.token_of_row)
                for tensor in (rows, ids.clip(-1, self.num_experts).astype("int32"), weights)
            ]
            report.facts.update({"x's dtype": x.dtype, "the experts a token": ids.shape[1]})
            report.rows_to_send = trips.rows_per_rank

        rows, ids, weights = (self._ranks.exchange(tensor, report.traffic) for tensor in outgoing)
        results = self._routed_experts(rows, ids, weights, None, self.expert_map)
        returned = self._ranks.exchange(results.detach(), report.traffic.T)

        row_of_slot = to_tensor(trips.row_of_slot)
        ones = paddle.ones(row_of_slot.shape[::-1], "float32")
        routed = moe_expert_reduce(returned, ones, row_of_slot, ones.astype("int32"))
        return (home.astype("float32") + routed.astype("float32").reshape(x.shape)).astype(x.dtype)


def _check_share(sizes: LayerConfig, quant_method: str, group_size: int) -> None:
    try:
        check_method(sizes, quant_method, group_size)
    except ValueError as error:
        raise ValueError(f"in this rank's share, {error}") from None


def _bits(tensor: Tensor) -> Tensor:
    """Paddle indexes these integers on every device, unlike FP8 and 16-bit floats."""
    return tensor.view({1: "uint8", 2: "int16", 4: "int32"}[tensor.element_size()])


def _take_rows(tensor: Tensor, rows: Array) -> Tensor:
    if not len(rows):
        return paddle.empty([0, tensor.shape[1]], tensor.dtype)
    return paddle.gather(_bits(tensor.detach().contiguous()), to_tensor(rows)).view(tensor.dtype)


def _copy_share(share: Share, whole: dict[str, Tensor], quant_method: str) -> dict[str, Tensor]:
    """Copies, since a view would keep the whole layer in memory and follow its changes."""
    # An FP8 checkpoint may leave its shared expert unquantised.
    shared_method = quant_method if "shared_down_proj_weight_scale" in whole else "none"
    tensors = {}
    for name in filter(share.holds, whole):
        method = shared_method if name.startswith("shared_") else quant_method
        part = share.take(name, _bits(whole[name]), method)
        tensors[name] = part.contiguous().clone().view(whole[name].dtype)
    return tensors
