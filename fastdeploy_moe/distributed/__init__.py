"""One layer spread over the ranks of a `paddle.distributed` group."""

from .._bindings import HAS_PADDLE
from .placement import balanced_placement
from .shards import Shard

__all__ = ["Shard", "balanced_placement"]

if HAS_PADDLE:
    from .layer import ShardedMoE

    __all__ += ["ShardedMoE"]
