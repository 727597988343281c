"""Random layers and batches that every process makes alike, from NumPy alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .shapes import LayerShape

Array = np.ndarray[Any, Any]

# Small layers rotate among copies, so that their weights never come from a cache.
WEIGHT_BYTES_TO_ROTATE = 600 << 20
EXPERT_SHIFT = 1009
STORED_BITS = {"weight_only_int8": 8, "weight_only_int4": 4, "block_wise_fp8": 8}


@dataclass(frozen=True)
class Contender:
    """One way to run a layer. `runner` names a function of cpu_runners."""

    runner: str
    dtype: str = "bfloat16"
    quant_method: str = "none"
    group_size: int = -1
    environment: dict[str, str] = field(default_factory=dict)

    def expert_bytes(self, shape: LayerShape) -> int:
        bits = STORED_BITS.get(self.quant_method, 32 if self.dtype == "float32" else 16)
        return 3 * shape.hidden * shape.width * bits // 8

    def copies(self, shape: LayerShape) -> int:
        return math.ceil(WEIGHT_BYTES_TO_ROTATE / (shape.experts * self.expert_bytes(shape)))


def random_values(rng: np.random.Generator, count: int, deviation: float) -> Array:
    """Normal values of 8 significant bits, which every dtype holds exactly."""
    step = 2.0 ** round(math.log2(deviation / 40))
    return np.rint(rng.standard_normal(count, np.float32) * 40).clip(-255, 255) * np.float32(step)


@dataclass(frozen=True)
class Stack:
    """Each expert's matrix is a window on one pool, so the stack is quick to make and to check."""

    pool: Array
    shape: tuple[int, int, int]

    def view(self, dtype: Any = None) -> Array:
        pool = self.pool.astype(dtype or self.pool.dtype)
        strides = [pool.itemsize * step for step in (EXPERT_SHIFT, self.shape[2], 1)]
        return as_strided(pool, self.shape, strides)


def random_matrices(
    contender: Contender, experts: int, inputs: int, outputs: int
) -> tuple[Stack, Array | None]:
    """The stored weights and their float32 scales."""
    rng = np.random.default_rng([inputs, outputs])
    count = inputs * outputs + experts * EXPERT_SHIFT
    if contender.quant_method == "none":
        return Stack(random_values(rng, count, inputs**-0.5), (experts, inputs, outputs)), None
    bits = STORED_BITS[contender.quant_method]
    codes = rng.integers(-128, 128, count, np.int8)
    if contender.quant_method == "block_wise_fp8":
        codes &= ~0x08  # which leaves no NaN
        scale_shape = (experts, math.ceil(outputs / 128), math.ceil(inputs / 128))
    else:
        groups = math.ceil(inputs / contender.group_size) if contender.group_size > 0 else 1
        scale_shape = (experts, groups, outputs)
    unit = 2.0 ** -(bits + round(math.log2(inputs) / 2) + 5)
    scales = (rng.integers(64, 128, scale_shape) * unit).astype(np.float32)
    return Stack(codes, (experts, outputs * bits // 8, inputs)), scales


class Layer:
    def __init__(self, contender: Contender, shape: LayerShape) -> None:
        hidden, width, experts, _ = shape
        self.contender, self.shape = contender, shape
        self.up_gate, self.up_gate_scale = random_matrices(contender, experts, hidden, 2 * width)
        self.down, self.down_scale = random_matrices(contender, experts, width, hidden)

    def arguments(self) -> dict[str, Any]:
        """The weight arguments of moe_experts, as NumPy arrays. Needs ml_dtypes."""
        dtype, method = self.contender.dtype, self.contender.quant_method
        fp8 = method == "block_wise_fp8"
        arguments: dict[str, Any] = {"quant_method": method}
        for name, stack, scale in (
            ("up_gate", self.up_gate, self.up_gate_scale),
            ("down", self.down, self.down_scale),
        ):
            weight = stack.view(dtype if scale is None else None)
            arguments[f"{name}_proj_weight"] = weight.view("float8_e4m3fn") if fp8 else weight
            if scale is not None:
                arguments[f"{name}_proj_scale"] = scale if fp8 else scale.astype(dtype)
        return arguments


class Batch:
    """Tokens with a softmax routing. `skew` is the deviation of the experts' mean logits."""

    def __init__(self, shape: LayerShape, tokens: int, seed: int, skew: float = 0.0) -> None:
        rng = np.random.default_rng([tokens, seed])
        self.x = random_values(rng, tokens * shape.hidden, 1.0).reshape(tokens, -1)
        self.logits = rng.standard_normal((tokens, shape.experts), np.float32)
        self.logits += skew * rng.standard_normal(shape.experts, np.float32)
        self.ids = np.argsort(-self.logits)[:, : shape.top_k].astype(np.int32)
        powers = np.exp(np.take_along_axis(self.logits, self.ids, axis=1))
        self.weights = powers / powers.sum(axis=1, keepdims=True)
