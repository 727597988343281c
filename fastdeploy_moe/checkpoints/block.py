"""Gathers a block's tensors, or one rank's share of them, into the layer's parameters."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from .._arrays import Array, aligned_empty
from ..config import FP8, FP8_BLOCK, ROUTER_PARAMETERS
from .families import Layout
from .files import Checkpoint
from .options import family_of, layer_config

_FP8 = "float8_e4m3fn"
_SCALE_SUFFIX = "_scale_inv"
# Copying this many rows at a time keeps a transposition in cache and a conversion small.
_ROWS_AT_ONCE = 64

Convert = Callable[[str, Array], Mapping[str, Array]]


class Formats(NamedTuple):
    """The `quant_method` in which a block's experts are stored."""

    routed: str
    shared: str


class Part(Protocol):
    """Some experts, a slice of their I, and a slice of the shared expert's I."""

    @property
    def experts(self) -> Sequence[int]: ...
    @property
    def width(self) -> range: ...
    @property
    def shared_width(self) -> range: ...


@dataclass(frozen=True)
class _Piece:
    """The part of a stored matrix, seen as [out,in], that the layer holds."""

    name: str
    shape: tuple[int, int]
    rows: range
    columns: range


def _slice(indices: range, step: int = 1) -> slice:
    """The indices themselves, or the blocks of `step` that cover them."""
    return slice(indices.start // step, math.ceil(indices.stop / step))


def _expect_shape(name: str, tensor: Array, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise ValueError(
            f"{name} must have shape {list(shape)} by config.json, but has {list(tensor.shape)}"
        )


def _copy(name: str, source: Array, target: Array) -> None:
    if (source.dtype == _FP8) != (target.dtype == _FP8):
        raise ValueError(f"{name} is {source.dtype}, which cannot be loaded as {target.dtype}")
    try:
        with np.errstate(over="raise"):
            # Only from float32 does NumPy report an overflow.
            narrows = target.dtype == np.float16 and source.dtype != np.float16
            values = source.astype(np.float32) if narrows else source
            values = values.astype(target.dtype, copy=False)
    except FloatingPointError:
        raise ValueError(f"{name} has values too large for float16: use bfloat16") from None
    bits = f"u{target.itemsize}"  # which NumPy moves faster than types that it does not know
    target.view(bits)[...] = values.view(bits)
    # Casts give NaN for what is too large for FP8, and the GPU kernels would read it as 480.
    if target.dtype == _FP8 and (target.view(bits) & 0x7F).max(initial=0) == 0x7F:
        raise ValueError(f"{name} has NaN among its FP8 weights")


class Block:
    """The MoE block of one decoder layer. Creating it reads no weights."""

    def __init__(
        self, source: str | os.PathLike[str], layer: int, revision: str | None = None
    ) -> None:
        if isinstance(layer, bool) or not isinstance(layer, int | np.integer):
            raise TypeError(f"layer must be an int, but is {layer!r}")
        self._checkpoint = Checkpoint(source, revision)
        self.config = layer_config(self._checkpoint.config)
        self._layout = self._find_layout(layer)
        self._prefix = self._layout.block.format(layer=layer)
        self._refuse_unknown_tensors()

    @property
    def formats(self) -> Formats:
        def stored(down: str) -> str:
            scale = self._prefix + down.format(expert=0) + _SCALE_SUFFIX
            return FP8 if scale in self._checkpoint.files else "none"

        return Formats(stored(self._layout.down), stored(self._layout.shared_down))

    def read(
        self, dtype: str, shard: Part | None = None, convert: Convert | None = None
    ) -> dict[str, Array]:
        """The layer's parameters by name, or one shard's part of them. The router is whole.

        Quantised matrices stay so, and come with their scales. Each other expert's matrix goes
        through `convert(name, matrix)` as [K,N] in `dtype`, on several threads, and the parameters
        that this returns are stacked in its place.
        """
        config, layout = self.config, self._layout
        experts = shard.experts if shard else range(config.num_experts)
        width = shard.width if shard else range(config.moe_intermediate_size)
        shared_width = shard.shared_width if shard else range(config.shared_intermediate_size)

        arrays = self._read_vectors(dtype, experts, width)
        routed = self._pieces(layout.up_gate, layout.down, config.moe_intermediate_size, width)
        for name, pieces in routed.items():
            arrays |= self._read_matrices(name, pieces, dtype, experts, convert)
        if shared_width:
            shared = self._pieces(
                layout.shared_up_gate,
                layout.shared_down,
                config.shared_intermediate_size,
                shared_width,
            )
            for name, pieces in shared.items():
                arrays |= self._read_matrices(f"shared_{name}", pieces, dtype, [None], convert)
        return arrays

    def _find_layout(self, layer: int) -> Layout:
        names = self._checkpoint.files
        layouts = family_of(self._checkpoint.config).layouts
        for layout in layouts:
            root, inner = map(re.escape, layout.block.split("{layer}"))
            pattern = re.compile(rf"{root}(\d+)({inner}(experts\.|{re.escape(layout.router)}))?")
            matches = [match for name in names if (match := pattern.match(name))]
            if not matches:
                continue
            layers = {int(match[1]) for match in matches}
            sparse = sorted({int(match[1]) for match in matches if match[2]})
            if layer in sparse:
                return layout
            problem = "is dense, with no experts" if layer in layers else "does not exist"
            raise ValueError(
                f"layer {layer} of {self._checkpoint.source} {problem}: its MoE layers are {sparse}"
            )
        expected = layouts[0].block.format(layer=layer) + layouts[0].router
        raise ValueError(f"{self._checkpoint.source} has no tensor {expected}")

    def _refuse_unknown_tensors(self) -> None:
        """A weight or bias that we left out would make the layer wrong without a sign."""
        layout = self._layout
        known = [layout.router, *layout.up_gate, layout.down, *layout.vectors.values()]
        if self.config.shared_intermediate_size:
            known += [*layout.shared_up_gate, layout.shared_down]
        experts = range(self.config.num_experts)
        expected = {self._prefix + name.format(expert=e) for name in known for e in experts}
        for name in self._checkpoint.files.keys() - expected:
            if name.startswith(self._prefix) and name.endswith(("weight", "bias")):
                raise ValueError(
                    f"{self._checkpoint.source} has the tensor {name}, "
                    "which the layer that config.json describes has no place for"
                )

    def _up_gate_rows(self, full_width: int, width: range) -> list[range]:
        if self.config.activation == "swigluoai":  # gate and up alternate
            return [range(2 * width.start, 2 * width.stop)]
        return [width, range(full_width + width.start, full_width + width.stop)]

    def _pieces(
        self, up_gate: tuple[str, ...], down: str, full_width: int, width: range
    ) -> dict[str, list[_Piece]]:
        hidden = self.config.hidden_size
        if len(up_gate) == 2:
            first = [_Piece(name, (full_width, hidden), width, range(hidden)) for name in up_gate]
        else:
            first = [
                _Piece(up_gate[0], (2 * full_width, hidden), rows, range(hidden))
                for rows in self._up_gate_rows(full_width, width)
            ]
        second = [_Piece(down, (hidden, full_width), range(hidden), width)]
        return {"up_gate_proj_weight": first, "down_proj_weight": second}

    def _read_vectors(self, dtype: str, experts: Sequence[int], width: range) -> dict[str, Array]:
        """The router and the biases."""
        shapes = self.config.parameter_shapes()
        arrays = {}
        for parameter, name in {"gate_weight": self._layout.router, **self._layout.vectors}.items():
            name, shape = self._prefix + name, shapes[parameter]
            source = self._checkpoint.tensor(name)
            transposed = parameter == "gate_weight" and not self._layout.router_is_in_out
            if source.shape != (1, *shape):
                _expect_shape(name, source, shape[::-1] if transposed else shape)
            source = source.T if transposed else source.reshape(shape)
            if parameter not in ROUTER_PARAMETERS:
                source = source[list(experts)]
            if parameter == "up_gate_proj_bias":
                rows = self._up_gate_rows(self.config.moe_intermediate_size, width)
                source = np.concatenate([source[:, _slice(part)] for part in rows], axis=1)
            arrays[parameter] = aligned_empty(
                source.shape, "float32" if parameter in ROUTER_PARAMETERS else dtype
            )
            _copy(name, source, arrays[parameter])
        return arrays

    def _matrix(self, name: str, shape: tuple[int, int], expert: int | None) -> Array:
        """One expert's matrix as [out,in]. The shared expert is None."""
        stacked = expert is not None and "{expert}" not in name
        name = self._prefix + name.format(expert=expert)
        tensor = self._checkpoint.tensor(name)
        stored = shape[::-1] if self._layout.experts_are_in_out else shape
        _expect_shape(name, tensor, (self.config.num_experts, *stored) if stacked else stored)
        matrix = tensor[expert] if stacked else tensor
        return matrix.T if self._layout.experts_are_in_out else matrix

    def _read_matrices(
        self,
        parameter: str,
        pieces: list[_Piece],
        dtype: str,
        experts: Sequence[int | None],
        convert: Convert | None,
    ) -> dict[str, Array]:
        outputs, inputs = sum(len(piece.rows) for piece in pieces), len(pieces[0].columns)
        is_fp8 = self._matrix(pieces[0].name, pieces[0].shape, (experts or [0])[0]).dtype == _FP8

        def read_one(expert: int | None) -> Mapping[str, Array]:
            if is_fp8:
                matrix = out_in = aligned_empty((outputs, inputs), _FP8)
            else:
                matrix = aligned_empty((inputs, outputs), dtype)
                out_in = matrix.T
            for piece, target in zip(pieces, np.split(out_in, len(pieces)), strict=True):
                name = self._prefix + piece.name.format(expert=expert)
                source = self._matrix(piece.name, piece.shape, expert)
                source = source[_slice(piece.rows), _slice(piece.columns)]
                for row in range(0, len(source), _ROWS_AT_ONCE):
                    rows = slice(row, row + _ROWS_AT_ONCE)
                    _copy(name, source[rows], target[rows])
            return convert(parameter, matrix) if convert and not is_fp8 else {parameter: matrix}

        stacks: dict[str, Array] = {}
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            results = pool.map(read_one, experts)
            for index, parts in enumerate(_with_progress(results, len(experts), parameter)):
                stacks = stacks or {
                    name: aligned_empty((len(experts), *part.shape), part.dtype)
                    for name, part in parts.items()
                }
                for name, part in parts.items():
                    stacks[name][index] = part
        if is_fp8:
            stacks[f"{parameter}_scale"] = self._read_scales(pieces, experts)
        return stacks

    def _read_scales(self, pieces: list[_Piece], experts: Sequence[int | None]) -> Array:
        # Gate and up become one matrix, so the first must end where a block does.
        seams = [len(piece.rows) for piece in pieces[:-1]]
        starts = [axis.start for piece in pieces for axis in (piece.rows, piece.columns)]
        if misfits := [size for size in seams + starts if size % FP8_BLOCK]:
            raise ValueError(
                f"block_wise_fp8 checkpoints need the expert width, and each share of it, to be a "
                f"multiple of {FP8_BLOCK}, but it has a boundary at {misfits[0]}"
            )

        def scales(piece: _Piece, expert: int | None) -> Array:
            rows, columns = (math.ceil(size / FP8_BLOCK) for size in piece.shape)
            blocks = self._matrix(piece.name + _SCALE_SUFFIX, (rows, columns), expert)
            part = blocks[_slice(piece.rows, FP8_BLOCK), _slice(piece.columns, FP8_BLOCK)]
            return np.array(part, np.float32)

        return np.array([np.concatenate([scales(p, e) for p in pieces]) for e in experts])


def _with_progress(
    results: Iterable[Mapping[str, Array]], total: int, label: str
) -> Iterator[Mapping[str, Array]]:
    from huggingface_hub.utils.tqdm import tqdm  # which honours HF_HUB_DISABLE_PROGRESS_BARS

    yield from tqdm(results, total=total, desc=label, unit="expert", leave=False)
