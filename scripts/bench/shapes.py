"""The layer shapes that the benchmarks time."""

from typing import NamedTuple


class LayerShape(NamedTuple):
    hidden: int
    width: int
    experts: int
    top_k: int


SHAPES = {
    "granite": LayerShape(1024, 512, 32, 8),
    "qwen3_30b": LayerShape(2048, 768, 128, 8),
    "ernie_21b": LayerShape(2560, 1536, 64, 6),
    "dsv3_tp8": LayerShape(7168, 256, 256, 8),
    "ernie_300b_tp8": LayerShape(8192, 448, 64, 8),
    "mixtral": LayerShape(4096, 14336, 8, 2),
}


def parse_shape(text: str) -> LayerShape:
    """A name from SHAPES, or H,I,E,k."""
    return SHAPES.get(text) or LayerShape(*map(int, text.split(",")))
