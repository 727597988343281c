"""The weight formats, one record each: all that Python knows of them. Needs no Paddle.

A matrix has K inputs and N outputs. A format stores it as one or more tensors, whose parameters
are named by the matrix's name and a suffix, and which have the experts as their first axis.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from . import rounding
from ._arrays import Array, stack_experts
from .packing import TILE

VALUES, SCALE, ZERO_POINT, GLOBAL_SCALE = "", "_scale", "_zero_point", "_global_scale"
NO_GROUPS = -1
FP8_BLOCK = 128
# Quantising this many columns at a time stays in cache. No format's scale may straddle two slabs.
_SLAB = 128


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str | None  # None for the activations' dtype

    def __str__(self) -> str:
        return f"{self.dtype or 'floating-point'} {list(self.shape)}"


@dataclass(frozen=True)
class StoredTensor:
    """How one of a format's tensors covers the matrix."""

    axes: str  # after the experts' axis: "k" runs over the inputs, "n" the outputs, and "1" nothing
    dtype: str | None = None  # None for the activations' dtype
    inputs_per_element: int = 1
    outputs_per_element: int = 1
    interleaved_rows: int = 1  # so many rows together are one run over the inputs
    input_tile: int = 1  # so many inputs are interleaved, and K is filled up to a multiple of it

    def spec(self, experts: int, inputs: int, outputs: int) -> TensorSpec:
        sizes = {
            "k": -(-self._filled(inputs) // self.inputs_per_element),
            "n": -(-outputs // self.outputs_per_element),
            "1": 1,
        }
        return TensorSpec((experts, *(sizes[axis] for axis in self.axes)), self.dtype)

    def take_outputs(self, tensor: Any, outputs: range, sections: int = 1) -> Any:
        """Keeps these outputs of each of so many equal sections. For arrays of any framework."""
        return self._take(tensor, "n", outputs, self.outputs_per_element, sections)

    def take_inputs(self, tensor: Any, inputs: range) -> Any:
        rows = self.interleaved_rows
        if rows == 1:
            return self._take(tensor, "k", inputs, self.inputs_per_element)
        runs = tensor.reshape([tensor.shape[0], tensor.shape[1] // rows, -1])
        kept = range(rows * inputs.start, rows * self._filled(inputs.stop))
        return self._take(runs, "k", kept, self.inputs_per_element).reshape([*tensor.shape[:2], -1])

    def _filled(self, inputs: int) -> int:
        return inputs + -inputs % self.input_tile

    def _take(self, tensor: Any, name: str, part: range, step: int, sections: int = 1) -> Any:
        if name not in self.axes:
            return tensor
        axis = 1 + self.axes.index(name)
        before, after = list(tensor.shape[:axis]), list(tensor.shape[axis + 1 :])
        pieces = tensor.reshape([math.prod(before), sections, -1, math.prod(after)])
        kept = pieces[:, :, part.start // step : -(-part.stop // step)]
        return kept.reshape([*before, -1, *after])


@dataclass(frozen=True, eq=False)
class WeightFormat:
    """A `quant_method` with one `group_size`, and with zero points or without."""

    names: tuple[str, ...]  # the first is its own, and the others are accepted too
    group_sizes: tuple[int, ...]  # likewise
    tensors: Mapping[str, StoredTensor]  # by suffix
    # From float32 [K,N] and the activations' dtype to the tensors, in order.
    rounding: Callable[[Array, np.dtype[Any]], tuple[Array, ...]] | None = None
    size_multiple: int = 1  # of K and N

    @property
    def quant_method(self) -> str:
        return self.names[0]

    @property
    def group_size(self) -> int:
        return self.group_sizes[0]

    @property
    def is_quantized(self) -> bool:
        return self.tensors[VALUES].dtype is not None

    @property
    def zero_points(self) -> bool:
        return ZERO_POINT in self.tensors

    @property
    def output_block(self) -> int:
        """Outputs can be told apart only in runs of so many."""
        return math.lcm(*(tensor.outputs_per_element for tensor in self.tensors.values()))

    @property
    def cut_step(self) -> int:
        """An expert's width can be cut at the multiples of this."""
        groups = (tensor.inputs_per_element for tensor in self.tensors.values())
        return math.lcm(self.tensors[VALUES].input_tile, self.output_block, *groups)

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments that name it, in `weight_format` and in the layer."""
        return {name: getattr(self, name) for name in ("quant_method", "group_size", "zero_points")}

    def specs(self, name: str, experts: int, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        """The parameters that store the matrices `name`."""
        return {
            name + suffix: tensor.spec(experts, inputs, outputs)
            for suffix, tensor in self.tensors.items()
        }

    def check_size(self, name: str, size: int) -> None:
        if size % self.size_multiple:
            raise ValueError(
                f"{self} needs {name} to be a multiple of {self.size_multiple}, but it is {size}"
            )

    def quantize(self, name: str, matrix: Array) -> dict[str, Array]:
        """One expert's parameters, from its matrix [K,N] in the activations' dtype."""
        if self.rounding is None:
            raise ValueError(f"weights cannot be quantised to {self}")
        slabs = []
        for start in range(0, matrix.shape[1], _SLAB):
            values = matrix[:, start : start + _SLAB].astype(np.float32, order="C")
            if not np.isfinite(values).all():
                raise ValueError(f"{name} must be finite to be quantised, but has NaN or infinity")
            slabs.append(self.rounding(values, matrix.dtype))
        return {
            name + suffix: np.concatenate([slab[index] for slab in slabs], tensor.axes.index("n"))
            for index, (suffix, tensor) in enumerate(self.tensors.items())
        }

    def quantize_stack(self, name: str, matrices: Array) -> dict[str, Array]:
        """The parameters for matrices [E,K,N]."""

        def quantize_one(expert: int) -> dict[str, Array]:
            try:
                return self.quantize(name, matrices[expert])
            except ValueError as error:
                raise ValueError(f"{error} (expert {expert})") from None

        return stack_experts(quantize_one, range(len(matrices)), name)

    def __str__(self) -> str:
        text = f"quant_method={self.quant_method!r}"
        if len(formats_named(self.quant_method)) > 1:
            text += f", group_size={self.group_size}"
        return text + ", zero_points=True" * self.zero_points

    def __reduce__(self) -> tuple[Any, ...]:
        return weight_format, tuple(self.keywords.values())


def _interleaved(bits: int) -> StoredTensor:
    """The layout of `paddle.nn.quant.weight_quantize` for architectures 75 to 100."""
    return StoredTensor(
        "nk", "int8", outputs_per_element=8 // bits, interleaved_rows=2, input_tile=TILE
    )


def _integers(bits: int, group_size: int, zero_points: bool = False) -> WeightFormat:
    grouped = group_size != NO_GROUPS
    scale = StoredTensor("kn", inputs_per_element=group_size) if grouped else StoredTensor("n")
    round_to: Callable[..., tuple[Array, ...]]
    if zero_points:
        round_to = rounding.fit_int4_with_zero_points
    elif bits == 4 and grouped:
        round_to = rounding.fit_int4
    else:  # as weight_quantize does
        round_to = functools.partial(rounding.round_to_integers, bits=bits)
    return WeightFormat(
        (f"weight_only_int{bits}",),
        (group_size,),
        {VALUES: _interleaved(bits), SCALE: scale}
        | ({ZERO_POINT: replace(scale, dtype="int8")} if zero_points else {}),
        functools.partial(round_to, group_size=group_size if grouped else None),
        size_multiple=max(group_size, 8 * bits),
    )


BIAS = StoredTensor("n")

UNQUANTIZED = WeightFormat(("none", "None", "w16a16"), (NO_GROUPS,), {VALUES: StoredTensor("kn")})
BLOCK_FP8 = WeightFormat(
    ("block_wise_fp8",),
    (FP8_BLOCK, NO_GROUPS),
    {
        VALUES: StoredTensor("nk", "float8_e4m3fn"),
        SCALE: StoredTensor("nk", "float32", FP8_BLOCK, FP8_BLOCK),
    },
    functools.partial(rounding.round_to_fp8_blocks, block=FP8_BLOCK),
)
MXFP4 = WeightFormat(
    ("mxfp4",),
    (32, NO_GROUPS),
    {VALUES: _interleaved(4), SCALE: StoredTensor("kn", "uint8", 32)},
    functools.partial(rounding.fit_mxfp4, group_size=32),
    size_multiple=32,
)
NVFP4 = WeightFormat(
    ("nvfp4",),
    (16, NO_GROUPS),
    {
        VALUES: _interleaved(4),
        SCALE: StoredTensor("kn", "float8_e4m3fn", 16),
        # The ops also take one for each matrix or half. This form can be cut anywhere.
        GLOBAL_SCALE: StoredTensor("n", "float32"),
    },
    functools.partial(rounding.fit_nvfp4, group_size=16),
    size_multiple=16,
)
COLUMN_FP8 = WeightFormat(
    ("weight_only_fp8",),
    (NO_GROUPS,),
    # paddle.save writes FP8 as int8, so without the last axis this could be mistaken for int8.
    {VALUES: BLOCK_FP8.tensors[VALUES], SCALE: StoredTensor("n1", "float32")},
    rounding.round_to_fp8_columns,
)
# The first record of a quant_method has its default group size.
FORMATS = (
    UNQUANTIZED,
    *(_integers(8, group_size) for group_size in (NO_GROUPS, 64, 128)),
    *(
        _integers(4, group_size, zero_points)
        for zero_points in (False, True)
        for group_size in (32, 64, 128, NO_GROUPS)
    ),
    MXFP4,
    NVFP4,
    COLUMN_FP8,
    replace(BLOCK_FP8, names=COLUMN_FP8.names, group_sizes=(FP8_BLOCK,)),
    BLOCK_FP8,
)
SUFFIXES = tuple(dict.fromkeys(suffix for record in FORMATS for suffix in record.tensors))


def formats_named(quant_method: str) -> list[WeightFormat]:
    """One for each group size, the default first."""
    if found := [record for record in FORMATS if quant_method in record.names]:
        return found
    names = tuple(dict.fromkeys(record.quant_method for record in FORMATS))
    raise ValueError(f"quant_method must be one of {names}, but is {quant_method!r}")


def weight_format(
    quant_method: str, group_size: int | None = None, zero_points: bool = False
) -> WeightFormat:
    records = [each for each in formats_named(quant_method) if each.zero_points == zero_points]
    if not records:
        raise ValueError(f"quant_method={quant_method!r} has no zero points")
    for record in records:
        if group_size is None or group_size in record.group_sizes:
            return record
    allowed = tuple(sorted(size for record in records for size in record.group_sizes))
    raise ValueError(
        f"group_size must be one of {allowed} for quant_method={quant_method!r}, "
        f"but is {group_size!r}"
    )
