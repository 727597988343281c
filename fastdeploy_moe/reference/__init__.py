"""Every op in float64 NumPy, sharing no code with the kernels.

The functions take the ops' arguments as NumPy arrays (`ml_dtypes` supplies bfloat16 and FP8) and
return real results unrounded. They define what valid input means and do not check it.
"""

from .accuracy import row_errors
from .experts import (
    fused_expert_moe,
    moe_block,
    moe_expert_ffn,
    moe_expert_reduce,
    moe_experts,
    moe_shared_expert,
)
from .formats import dequantize, pack, quantize, unpack
from .routing import moe_route, moe_topk_select, noaux_tc
from .sorting import moe_align_block_size, moe_expert_dispatch

__all__ = [
    "dequantize",
    "fused_expert_moe",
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
    "pack",
    "quantize",
    "row_errors",
    "unpack",
]
