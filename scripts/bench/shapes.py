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
_INT4, _INT8 = {"quant_method": "weight_only_int4"}, {"quant_method": "weight_only_int8"}
# By the name of their column, the problem's fields.
FORMATS: dict[str, dict[str, Any]] = {
    "int8": _INT8,
    **{f"int8-g{size}": _INT8 | {"group_size": size} for size in (128, 64)},
    "int4": _INT4,
    **{f"int4-g{size}": _INT4 | {"group_size": size} for size in (128, 64, 32)},
    "int4-zero-points": _INT4 | {"group_size": 32, "zero_points": True},
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "nvfp4"},
    "fp8": {"quant_method": "block_wise_fp8"},
    "fp8-channel": {"quant_method": "weight_only_fp8"},
}


def parse_shape(text: str, **fields: Any) -> Problem:
    """A name from NAMED_SHAPES, or H,I,E,k. `fields` are the problem's others."""
    hidden, width, experts, top_k = NAMED_SHAPES.get(text) or map(int, text.split(","))
    return Problem(1, hidden, width, experts, top_k, **fields)


def quantized(problem: Problem, name: str) -> Problem:
    """A width that the groups do not divide gets the next smaller ones."""
    problem = problem.but(layout="kn", **FORMATS[name])
    return (
        problem.but(group_size=64) if problem.group_size == 128 and problem.width % 128 else problem
    )
