"""Mixture-of-Experts inference for PaddlePaddle."""

from typing import Any

from . import distributed, incubate
from ._bindings import HAS_PADDLE
from .activations import Activation
from .experts import ExpertWeights
from .integrations.conversion import convert
from .ops import (
    fused_expert_moe,
    moe_align_block_size,
    moe_block,
    moe_expert_dispatch,
    moe_expert_ffn,
    moe_expert_reduce,
    moe_experts,
    moe_route,
    moe_shared_expert,
    moe_topk_select,
    noaux_tc,
)

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "ExpertWeights",
    "convert",
    "distributed",
    "fused_expert_moe",
    "incubate",
    "moe_align_block_size",
    "moe_block",
    "moe_expert_dispatch",
    "moe_expert_ffn",
    "moe_expert_reduce",
    "moe_experts",
    "moe_route",
    "moe_shared_expert",
    "moe_topk_select",
    "noaux_tc",
]

if HAS_PADDLE:
    from ._bindings.library import library_path
    from .layer import FusedMoE

    __all__ += ["FusedMoE", "library_path"]
else:

    def __getattr__(name: str) -> Any:
        if name in ("FusedMoE", "library_path"):
            raise ImportError(f"fastdeploy_moe.{name} needs PaddlePaddle, which is not installed")
        raise AttributeError(f"module 'fastdeploy_moe' has no attribute '{name}'")
