"""`FusedMoE`: a router and its experts as one Paddle layer."""

from .fused_moe import FusedMoE

__all__ = ["FusedMoE"]
