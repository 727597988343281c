"""The layer shapes that the benchmarks time."""

from typing import Any

from fastdeploy_moe.testing import Problem

# H, I, E, k
SHAPES = {
    "granite": (1024, 512, 32, 8),
    "qwen3_30b": (2048, 768, 128, 8),
    "ernie_21b": (2560, 1536, 64, 6),
    "dsv3_tp8": (7168, 256, 256, 8),
    "ernie_300b_tp8": (8192, 448, 64, 8),
    "mixtral": (4096, 14336, 8, 2),
}
# gpt-oss-120b, padded as other libraries need it.
NAMED_SHAPES = SHAPES | {"wide": (2944, 2944, 128, 4)}
SHARED_WIDTHS = {"ernie_21b": 3072, "dsv3_tp8": 256}
# By the name of their column: quant_method and group_size.
FORMATS = {
    "int8": ("weight_only_int8", -1),
    "int8-g128": ("weight_only_int8", 128),
    "int8-g64": ("weight_only_int8", 64),
    "int4": ("weight_only_int4", -1),
    "int4-g128": ("weight_only_int4", 128),
    "int4-g64": ("weight_only_int4", 64),
    "fp8": ("block_wise_fp8", -1),
}


def parse_shape(text: str, **fields: Any) -> Problem:
    """A name from NAMED_SHAPES, or H,I,E,k. `fields` are the problem's others."""
    hidden, width, experts, top_k = NAMED_SHAPES.get(text) or map(int, text.split(","))
    return Problem(1, hidden, width, experts, top_k, **fields)


def quantized(problem: Problem, name: str) -> Problem:
    quant_method, group_size = FORMATS[name]
    return problem.but(quant_method=quant_method, group_size=group_size, layout="kn")
