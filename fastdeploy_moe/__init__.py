"""Mixture-of-Experts inference for PaddlePaddle."""

from typing import TYPE_CHECKING

from . import distributed, incubate
from ._bindings import last_kernel_choice, offer_paddle_class
from ._bindings.library import library_path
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
from .quantization import quantize_experts

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "ExpertWeights",
    "convert",
    "distributed",
    "fused_expert_moe",
    "incubate",
    "last_kernel_choice",
    "library_path",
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
    "quantize_experts",
]

if TYPE_CHECKING:
    from .layer import FusedMoE as FusedMoE

__getattr__ = offer_paddle_class(__name__, ".layer", "FusedMoE")
