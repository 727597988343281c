"""What every call of a sharded layer has, whatever its mode and its device."""

from __future__ import annotations

import functools
import zlib
from typing import Any

import paddle

from .._bindings import Tensor
from ..config import dtype_name
from ..layer import FusedMoE
from ..layer.weights import to_tensor
from .agreement import Facts
from .itinerary import Destinations
from .ranks import Ranks
from .shards import Shard
from .tensors import Tensors
from .work import STAMPS, ExchangedWork, SummedWork

_tensors_by_device: dict[str, Tensors] = {}


class Caller:
    """Calls one layer, for as long as it has this identity and stays on its device.

    A mode is a pair of methods. `prepare` is what a rank does alone, and what may fail on it alone.
    `finish` makes the collectives.
    """

    def __init__(self, local: FusedMoE, shard: Shard, ranks: Ranks, identity: Facts) -> None:
        self._local, self._ranks, self._is_first = local, ranks, True
        self._identity: Facts = {"what to do": f"call a layer in mode {shard.mode}"} | identity
        self._checksum = zlib.crc32(ascii(self._identity).encode())
        # It changes when the layer moves to another device, and is cheaper to ask for than that.
        self.address = local.expert_map.data_ptr()
        place = local.expert_map.place
        tensors = Tensors(paddle, functools.partial(to_tensor, place=place))
        self._tensors = _tensors_by_device.setdefault(str(place), tensors)


@functools.lru_cache(1024)
def _signature(layer_checksum: int, *sizes: Any) -> int:
    return zlib.crc32(repr(sizes).encode(), layer_checksum) % STAMPS


class SummingCaller(Caller):
    """The modes "expert" and "tensor"."""

    def __init__(self, local: FusedMoE, shard: Shard, ranks: Ranks, identity: Facts) -> None:
        super().__init__(local, shard, ranks, identity)
        self.work = SummedWork(self._tensors, local, shard, ranks.count)

    def prepare(self, x: Tensor, topk_idx: Tensor, topk_weight: Tensor) -> tuple[Tensor, ...]:
        return x, self.work.part(x, topk_idx, topk_weight)

    def _signature(self, x: Any) -> int:
        return _signature(self._checksum, x.dtype, *x.shape)

    def _facts(self, x: Tensor, stamp: Any) -> Facts:
        return self._identity | {
            "x's shape": list(x.shape),
            "x's dtype": dtype_name(x.dtype),
            "x's values (a checksum)": int(stamp),
        }


class UncheckedCaller(SummingCaller):
    def finish(self, x: Tensor, part: Tensor) -> Tensor:
        return self._ranks.add_up(part.astype("float32")).astype(part.dtype)


class ExchangingCaller(Caller):
    """The mode "all_to_all"."""

    def __init__(self, local: FusedMoE, shard: Shard, ranks: Ranks, identity: Facts) -> None:
        super().__init__(local, shard, ranks, identity)
        self.work = ExchangedWork(self._tensors, local, shard, ranks.count)
        self._destinations = Destinations(shard)

    def prepare(self, x: Tensor, topk_idx: Tensor, topk_weight: Tensor) -> tuple[Tensor, ...]:
        return x, *self.work.start(self._local._as_input(x), topk_idx, topk_weight)

    def _signature(self, x: Any, top_k: int) -> int:
        return _signature(self._checksum, x.dtype, top_k)

    def _facts(self, x: Tensor, top_k: int) -> Facts:
        return self._identity | {"x's dtype": dtype_name(x.dtype), "the experts a token": top_k}
