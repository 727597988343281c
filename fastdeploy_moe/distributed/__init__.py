"""One layer spread over the ranks of a `paddle.distributed` group."""

from ..balancing import balanced_placement
from .layer import ShardedMoE

__all__ = ["ShardedMoE", "balanced_placement"]
