"""`ShardedMoE`: one rank's shard of a `FusedMoE`, called like the whole."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import numpy as np
import paddle

from .._arrays import Array
from .._bindings import Tensor
from .._bindings.paddle_private import Layer, keep_failed_program
from ..config import OPTIONS, PARAMETERS, ROUTER_PARAMETERS, LayerConfig, dtype_name
from ..layer import FusedMoE
from ..layer.fitting import summary
from ..layer.fused_moe import to_tensors
from ..layer.sources import Source
from ..layer.weights import PinnedWeight, to_array, to_tensor
from ..ops import moe_expert_reduce
from .itinerary import Itinerary
from .ranks import Ranks, Report
from .shards import WIDTHS, Shard


class ShardedMoE(Layer):
    """Made by `FusedMoE.shard` or `from_pretrained`. All ranks of the group call it together.

    `local` is a `FusedMoE` with this rank's weights, and `share` says which part they are. The
    parameters and options of `local` are this layer's too, but the sizes are the whole layer's.
    """

    local: FusedMoE
    share: Shard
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
            _check_class(type(layer))
            layer._check_parts()
            formats = layer._formats
            shard = Shard.of(layer.config, ranks.rank, ranks.count, mode, placement, formats)
            # Copies, since a view would keep the whole layer in memory and follow its changes.
            parts = {
                name: shard.take(name, _bits(whole), formats).contiguous().clone().view(whole.dtype)
                if shard.holds(name)
                else None
                for name, whole in layer._tensors().items()
            }
            local = layer._copy_with(shard.local_config, formats, parts, len(shard.experts))
            self._join(local, ranks, shard)
            report.facts.update(self._identity())

    @classmethod
    def load(
        cls,
        local_class: type[FusedMoE],
        open_source: Callable[[], Source],
        group: Any,
        mode: str,
        placement: Sequence[int] | None,
    ) -> ShardedMoE:
        """For `FusedMoE.from_pretrained`."""
        ranks, layer = Ranks(group), cls.__new__(cls)
        with ranks.agreeing("load a layer") as report:
            _check_class(local_class)
            source = open_source()
            shard = Shard.of(
                source.config, ranks.rank, ranks.count, mode, placement, source.formats
            )
            arrays = {
                name: array for name, array in source.read(shard).items() if shard.holds(name)
            }
            local = local_class._assemble(
                shard.local_config,
                source.formats,
                source.dtype,
                to_tensors(arrays),
                len(shard.experts),
            )
            layer._join(local, ranks, shard)
            report.facts.update(layer._identity())
        return layer

    def quantize(self, quant_method: str, *, group_size: int | None = None) -> ShardedMoE:
        layer = type(self).__new__(type(self))
        with self._ranks.agreeing("quantise a layer") as report:
            try:
                local = self.local.quantize(quant_method, group_size=group_size)
            except ValueError as error:
                raise ValueError(f"in this rank's shard, {error}") from None
            layer._join(local, self._ranks, self.share)
            layer.check_ranks = self.check_ranks
            report.facts.update(layer._identity())
        return layer

    def shard(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError("this layer is already sharded")

    def save_pretrained(self, folder: Any) -> NoReturn:
        raise ValueError(
            "a shard cannot be saved in a folder: save the whole layer, and load it with shard="
        )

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
            part = self.local.forward(x, topk_idx, topk_weight)
            report.facts.update({"x's shape": list(part.shape), "x's dtype": part.dtype})
        # A 16-bit sum would be rounded once for each rank.
        total = part.astype("float32")
        self._ranks.add_up(total)
        return total.astype(part.dtype)

    def expert_load(self, topk_idx: Tensor) -> Tensor:
        """In all-to-all mode the counts are of all the ranks' tokens, so every rank must ask."""
        if self.share.mode != "all_to_all":
            return self.local.expert_load(topk_idx)
        with self._ranks.agreeing("count the load"):
            load = self.local.expert_load(topk_idx)
        self._ranks.add_up(load)
        return load

    @property
    def config(self) -> LayerConfig:
        return LayerConfig(*(getattr(self, name) for name in OPTIONS))

    def astype(self, dtype: Any = None) -> ShardedMoE:
        self.to(dtype=dtype_name(dtype))
        return self

    def extra_repr(self) -> str:
        whole = summary(self.config, self.local._formats)
        return f"{whole}, mode={self.share.mode!r}, rank={self.share.rank}"

    def before_load(self, state: Mapping[str, Any]) -> None:
        self._check_marks(state)
        self.local.before_load(state)

    def before_cast(self, dtype: Any) -> None:
        self.local.before_cast(dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "local" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.share.config if name in WIDTHS else self.local, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PARAMETERS or name in OPTIONS:
            setattr(self.local, name, value)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "local" in state:
            super().__setstate__(state)
            return
        # In 0.1.0 this class was a FusedMoE itself.
        ranks, shard = state.pop("_ranks"), state.pop("share")
        local, config = FusedMoE.__new__(FusedMoE), shard.local_config
        local.__setstate__(state | {name: getattr(config, name) for name in WIDTHS})
        self._join(local, ranks, shard)
        self.check_ranks = state.get("check_ranks", True)

    def _join(self, local: FusedMoE, ranks: Ranks, shard: Shard) -> None:
        super().__init__()
        # Parameters, so that they follow the layer to its device, and are in its state dict.
        for name, mark in _marks(shard).items():
            if getattr(local, name, None) is None:
                setattr(local, name, PinnedWeight.holding(to_tensor(mark, local.gate_weight.place)))
        # As a sublayer, it would put its name into the keys of the state dict.
        self.__dict__.update(local=local, share=shard, _ranks=ranks)
        self.share_members_with(local)

    def _identity(self) -> dict[str, Any]:
        """What shows that the ranks hold shards of one layer."""
        routers = [getattr(self, name) for name in ROUTER_PARAMETERS if name.startswith("gate")]
        return {
            **vars(self.config),
            "the formats": [str(record) for record in self.local._formats],
            "the weights' dtype": self.local._dtype_name,
            "mode": self.share.mode,
            "placement (a checksum)": zlib.crc32(repr(self.share.owners).encode()),
            "the router's weights (checksums)": [
                zlib.crc32(to_array(weight).tobytes()) for weight in routers if weight is not None
            ],
        }

    def _check_marks(self, state: Mapping[str, Any]) -> None:
        own = _marks(self.share)
        saved = {name: np.asarray(state.get(name, mark)) for name, mark in own.items()}
        if not np.array_equal(saved["share_rank"], own["share_rank"]):
            raise ValueError(
                f"rank {self.share.rank} was given the shard of rank {saved['share_rank'].item()}"
            )
        if not np.array_equal(saved["expert_map"], own["expert_map"]):
            raise ValueError(
                f"rank {self.share.rank} holds the experts {self.share.experts}, but was given the "
                f"experts {np.flatnonzero(saved['expert_map'] >= 0).tolist()}: "
                "shard the layer with the mode and the placement that were saved"
            )

    @contextmanager
    def _agreeing_on_call(self) -> Iterator[Report]:
        with self._ranks.agreeing(f"call a layer in mode {self.share.mode}") as report:
            if self.share.rank != self._ranks.rank:  # a pickle
                raise ValueError(
                    f"rank {self._ranks.rank} was given the shard of rank {self.share.rank}"
                )
            self._check_marks(self.own_parameters())  # which more than set_state_dict can change
            report.facts.update(hidden_size=self.hidden_size, num_experts=self.num_experts)
            yield report

    def _send_tokens_to_experts(self, x: Tensor, topk_idx: Tensor, topk_weight: Tensor) -> Tensor:
        local = self.local
        with self._agreeing_on_call() as report:
            if topk_idx is None and topk_weight is None:
                topk_idx, topk_weight = local.route(x)
            x = local._as_input(x)
            # With no expert mapped, the op gives the shared expert's output or zeros. It also
            # checks the arguments here at their source, before another rank could trip on them.
            nowhere = paddle.full_like(local.expert_map, -1)
            home = local._routed_output(x, topk_idx, topk_weight, nowhere, local._shared_output(x))
            rows, ids, weights = (t.reshape([-1, t.shape[-1]]) for t in (x, topk_idx, topk_weight))
            trips = Itinerary(ids.numpy(), self.share.owners or (), self._ranks.count)
            outgoing = [
                _take_rows(tensor, trips.token_of_row)
                for tensor in (rows, ids.clip(-1, self.num_experts).astype("int32"), weights)
            ]
            report.facts.update({"x's dtype": x.dtype, "the experts a token": ids.shape[1]})
            report.facts.update({"topk_weight's dtype": weights.dtype})
            report.rows_to_send = trips.rows_per_rank

        rows, ids, weights = (self._ranks.exchange(tensor, report.traffic) for tensor in outgoing)
        results = local._routed_output(rows, ids, weights, local.expert_map)
        returned = self._ranks.exchange(results.detach(), report.traffic.T)

        row_of_slot = to_tensor(trips.row_of_slot)
        ones = paddle.ones(row_of_slot.shape[::-1], "float32")
        routed = moe_expert_reduce(returned, ones, row_of_slot, ones.astype("int32"))
        return (home.astype("float32") + routed.astype("float32").reshape(x.shape)).astype(x.dtype)


def _check_class(layer_class: type[FusedMoE]) -> None:
    if layer_class.forward is not FusedMoE.forward:
        raise TypeError(
            f"{layer_class.__name__} has a forward of its own, which would see one rank's part "
            "of the sum: put that code in a layer that holds the sharded one"
        )


def _marks(shard: Shard) -> dict[str, Array]:
    """What tells one shard's weights from another's, whose shapes may be the same."""
    return {"expert_map": shard.expert_map, "share_rank": np.array([shard.rank], np.int32)}


def _bits(tensor: Tensor) -> Tensor:
    """Paddle indexes these integers on every device, unlike FP8 and 16-bit floats."""
    return (
        tensor.detach()
        .contiguous()
        .view({1: "uint8", 2: "int16", 4: "int32"}[tensor.element_size()])
    )


def _take_rows(tensor: Tensor, rows: Array) -> Tensor:
    if not len(rows):
        return paddle.empty([0, tensor.shape[1]], tensor.dtype)
    return paddle.gather(_bits(tensor), to_tensor(rows)).view(tensor.dtype)
