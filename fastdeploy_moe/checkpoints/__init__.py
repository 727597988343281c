"""Reads one MoE block of a safetensors checkpoint into NumPy arrays. Needs no Paddle.

`files` and `hub` give tensors by name. A `family` says where a model keeps its block's matrices and
options, and a `reader` how one matrix is stored. `Block` puts these together.
"""

from .block import Block
from .families import FAMILIES, REFUSED, register_family
from .family import Family, InOut, Mlp, OutIn
from .files import Checkpoint
from .model_config import Key, ModelConfig

__all__ = [
    "FAMILIES",
    "REFUSED",
    "Block",
    "Checkpoint",
    "Family",
    "InOut",
    "Key",
    "Mlp",
    "ModelConfig",
    "OutIn",
    "register_family",
]
