"""Reads one MoE block of a safetensors checkpoint into NumPy arrays. Needs no Paddle."""

from .block import Block
from .files import Checkpoint

__all__ = ["Block", "Checkpoint"]
