"""`ShardedMoE`: one rank's shard of a `FusedMoE`, called like the whole."""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import paddle

from .._arrays import Array
from .._bindings import Tensor
from .._bindings.paddle_private import Layer, amp_is_on, keep_failed_program
from ..config import OPTIONS, PARAMETERS, ROUTER_PARAMETERS, LayerConfig, dtype_name
from ..layer import FusedMoE
from ..layer.fitting import summary
from ..layer.fused_moe import to_tensors
from ..layer.sources import Source
from ..layer.weights import PinnedWeight, to_array, to_tensor
from . import cpu_calls, gpu_calls
from .agreement import Facts, agreeing, report_failure
from .calls import UncheckedCaller
from .placement import Placement
from .ranks import Ranks
from .shards import WIDTHS, Shard
from .tensors import count_tokens

_SETTINGS = ("check_ranks", "max_tokens_per_rank")


class Mark(PinnedWeight):
    """Tells one shard's weights from another's. To read it waits for the device, so it remembers
    whether a load may have written to it since."""

    is_checked = False

    def set_value(self, value: Any) -> None:
        self.is_checked = False
        super().set_value(value)

    def distributed_target(self, *arguments: Any, **keywords: Any) -> Any:
        self.is_checked = False
        return super().distributed_target(*arguments, **keywords)


class ShardedMoE(Layer):
    """Made by `FusedMoE.shard` or `from_pretrained`. All ranks of the group call it together.

    `local` is a `FusedMoE` with this rank's weights, and `share` says which part they are. The
    parameters and options of `local` are this layer's too, but the sizes are the whole layer's.
    """

    local: FusedMoE
    share: Shard
    # In the modes "expert" and "tensor", False leaves out the stamps, and the wait for the device
    # when x changes its shape. Ranks that disagree about x then hang or get a wrong sum.
    check_ranks = True
    # In all-to-all mode, a number gives every exchange one size, so that the host reads nothing.
    max_tokens_per_rank: int | None = None
    # Made by the first call, and again after anything has changed that the ranks must agree about.
    _caller: Any = None

    def __init__(
        self,
        layer: FusedMoE,
        group: Any = None,
        *,
        mode: str = "expert",
        placement: Placement | None = None,
        max_tokens_per_rank: int | None = None,
    ) -> None:
        ranks = Ranks(group)
        with agreeing(ranks, "shard a layer") as facts:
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
            self.max_tokens_per_rank = max_tokens_per_rank
            facts.update(self._identity())

    @classmethod
    def load(
        cls,
        local_class: type[FusedMoE],
        open_source: Callable[[], Source],
        group: Any,
        mode: str,
        placement: Placement | None,
        max_tokens_per_rank: int | None,
    ) -> ShardedMoE:
        """For `FusedMoE.from_pretrained`."""
        ranks, layer = Ranks(group), cls.__new__(cls)
        with agreeing(ranks, "load a layer") as facts:
            _check_class(local_class)
            source = open_source()
            shard = Shard.of(
                source.config, ranks.rank, ranks.count, mode, placement, source.formats
            )
            _checked_max_tokens(max_tokens_per_rank, mode)  # before the long read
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
            layer.max_tokens_per_rank = max_tokens_per_rank
            facts.update(layer._identity())
        return layer

    def quantize(
        self, quant_method: str, *, group_size: int | None = None, zero_points: bool = False
    ) -> ShardedMoE:
        layer = type(self).__new__(type(self))
        with agreeing(self._ranks, "quantise a layer") as facts:
            try:
                local = self.local.quantize(
                    quant_method, group_size=group_size, zero_points=zero_points
                )
            except ValueError as error:
                raise ValueError(f"in this rank's shard, {error}") from None
            layer._join(local, self._ranks, self.share)
            layer.__dict__.update({name: getattr(self, name) for name in _SETTINGS})
            facts.update(layer._identity())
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
        ranks, is_amp = self._ranks, amp_is_on()
        try:
            caller = self._current_caller()
            if is_amp:
                if topk_idx is None and topk_weight is None:
                    topk_idx, topk_weight = self.local.route(x)  # before x is rounded
                x = self.local._as_input(x)
            self._check_token_count(x)
            if ranks.count == 1:
                return self.local.forward(x, topk_idx, topk_weight)
            prepared = caller.prepare(x, topk_idx, topk_weight)
        except Exception as error:
            if self.check_ranks or self.share.mode == "all_to_all":
                report_failure(ranks, error)
            raise
        if not is_amp:
            return caller.finish(*prepared)
        with paddle.amp.auto_cast(enable=False):  # which would round the sums and the stamps
            return caller.finish(*prepared)

    def expert_load(self, topk_idx: Tensor) -> Tensor:
        """In all-to-all mode the counts are of all the ranks' tokens, so every rank must ask."""
        if self.share.mode != "all_to_all":
            return self.local.expert_load(topk_idx)
        with agreeing(self._ranks, "count the load"):
            load = self.local.expert_load(topk_idx)
        return self._ranks.add_up(load)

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
        self._caller = None

    def before_cast(self, dtype: Any) -> None:
        self.local.before_cast(dtype)
        self._caller = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "local" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.share.config if name in WIDTHS else self.local, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PARAMETERS or name in OPTIONS:
            setattr(self.local, name, value)
        elif name == "max_tokens_per_rank":
            self.__dict__[name] = _checked_max_tokens(value, self.share.mode)
        else:
            super().__setattr__(name, value)
        if name in (*PARAMETERS, *OPTIONS, *_SETTINGS):
            self._caller = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_caller"}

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
                setattr(local, name, Mark.holding(to_tensor(mark, local.gate_weight.place)))
            Mark.adopt(getattr(local, name))
        # As a sublayer, it would put its name into the keys of the state dict.
        self.__dict__.update(local=local, share=shard, _ranks=ranks)
        self.share_members_with(local)

    def _identity(self) -> Facts:
        """What shows that the ranks hold shards of one layer."""
        routers = [getattr(self, name) for name in ROUTER_PARAMETERS if name.startswith("gate")]
        return {
            **vars(self.config),
            "the formats": [str(record) for record in self.local._formats],
            "the weights' dtype": self.local._dtype_name,
            "mode": self.share.mode,
            "max_tokens_per_rank": self.max_tokens_per_rank,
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

    def _current_caller(self) -> Any:
        local, shard, caller = self.local, self.share, self._caller
        marks = local.expert_map, local.share_rank
        are_checked = all(getattr(mark, "is_checked", False) for mark in marks)
        if caller and are_checked and caller.address == marks[0].data_ptr():
            return caller
        self._caller = None
        if shard.rank != self._ranks.rank:  # a pickle
            raise ValueError(f"rank {self._ranks.rank} was given the shard of rank {shard.rank}")
        self._check_marks(self.own_parameters())  # which more than set_state_dict can change
        for mark in marks:
            Mark.adopt(mark).is_checked = True
        calls = calls_on(marks[0].place)
        if shard.mode == "all_to_all":
            kind = calls.FixedExchange if self.max_tokens_per_rank else calls.RoutedExchange
        else:
            kind = calls.Summing if self.check_ranks else UncheckedCaller
        self._caller = kind(local, shard, self._ranks, self._identity())
        return self._caller

    def _check_token_count(self, x: Tensor) -> None:
        most = self.max_tokens_per_rank
        if most and isinstance(x, paddle.Tensor) and count_tokens(x) > most:
            raise ValueError(
                f"x has {count_tokens(x)} tokens, but max_tokens_per_rank is {most}: "
                "raise it on every rank, or set it to None for a long batch"
            )


def calls_on(place: Any) -> Any:
    return cpu_calls if place.is_cpu_place() else gpu_calls


def _checked_max_tokens(value: Any, mode: str) -> int | None:
    if value is None:
        return None
    if mode != "all_to_all":
        raise ValueError(f"max_tokens_per_rank needs mode 'all_to_all', but the mode is {mode!r}")
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"max_tokens_per_rank must be an int, but is {type(value).__name__}")
    if value < 1:
        raise ValueError(f"max_tokens_per_rank must be at least 1, but is {value}")
    return int(value)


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
