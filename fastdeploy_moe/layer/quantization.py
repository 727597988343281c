"""Turns a layer's matrices into the quantised formats that the kernels read."""

from __future__ import annotations

import numpy as np
import paddle

from .._arrays import Array, aligned_empty
from .._bindings import Tensor
from .._weights import to_array, to_tensor
from ..config import FP8, FP8_BLOCK, INTEGER_TILE, LayerConfig

INTEGER_METHODS = ("weight_only_int8", "weight_only_int4")
_FP8_MAX = 448
# weight_quantize writes one layout for architectures 75 to 100. On a CPU it cannot pick one.
_LAYOUT_ARCHITECTURE = 80


def check_method(config: LayerConfig, quant_method: str, group_size: int) -> None:
    if quant_method not in (*INTEGER_METHODS, FP8):
        raise ValueError(
            f"quant_method must be one of {(*INTEGER_METHODS, FP8)}, but is {quant_method!r}"
        )
    allowed = (-1, FP8_BLOCK) if quant_method == FP8 else (-1, 64, 128)
    if group_size not in allowed:
        raise ValueError(
            f"group_size must be one of {allowed} for {quant_method}, but is {group_size!r}"
        )
    if quant_method == FP8:
        return
    step = max(group_size, INTEGER_TILE)
    for name in ("hidden_size", "moe_intermediate_size", "shared_intermediate_size"):
        if getattr(config, name) % step:
            raise ValueError(
                f"{quant_method} with group_size {group_size} needs {name} to be a multiple of "
                f"{step}, but it is {getattr(config, name)}"
            )


def _to_fp8(matrix: Array) -> tuple[Array, Array]:
    values = matrix.T.astype(np.float32)
    peaks = np.abs(values)
    for axis, size in enumerate(values.shape):
        peaks = np.maximum.reduceat(peaks, np.arange(0, size, FP8_BLOCK), axis)
    scale = np.maximum(peaks / _FP8_MAX, np.finfo(np.float32).tiny)
    spread = scale.repeat(FP8_BLOCK, 0).repeat(FP8_BLOCK, 1)[: len(values), : values.shape[1]]
    return (values / spread).astype("float8_e4m3fn"), scale


def _to_integers(matrix: Array, quant_method: str, group_size: int) -> tuple[Array, Array]:
    # weight_quantize takes only 16-bit input, and bfloat16 has float32's range.
    narrow = matrix.astype("bfloat16") if matrix.dtype == np.float32 else matrix
    with paddle.base.framework._dygraph_place_guard(paddle.CPUPlace()):
        weight, scale = paddle.nn.quant.weight_quantize(
            to_tensor(narrow), quant_method, _LAYOUT_ARCHITECTURE, group_size
        )
    return to_array(weight), to_array(scale).astype(matrix.dtype)


def quantize_matrices(
    name: str, matrices: Tensor, quant_method: str, group_size: int
) -> tuple[Tensor, Tensor]:
    """The stored weight and the scales of matrices [E,K,N], made one expert at a time."""
    stacks: list[Array] = []
    for expert in range(matrices.shape[0]):
        matrix = to_array(matrices[expert])
        if not np.isfinite(matrix).all():
            raise ValueError(f"{name} must be finite to be quantised, but expert {expert} is not")
        if quant_method == FP8:
            parts = _to_fp8(matrix)
        else:
            parts = _to_integers(matrix, quant_method, group_size)
        stacks = stacks or [aligned_empty((matrices.shape[0], *p.shape), p.dtype) for p in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[expert] = part
    return to_tensor(stacks[0], matrices.place), to_tensor(stacks[1], matrices.place)
