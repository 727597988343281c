"""One layer spread over the ranks of a `paddle.distributed` group."""

from .._bindings import offer_paddle_class
from .placement import balanced_placement
from .shards import Shard

__all__ = ["Shard", "balanced_placement"]

__getattr__ = offer_paddle_class(__name__, ".layer", "ShardedMoE")
