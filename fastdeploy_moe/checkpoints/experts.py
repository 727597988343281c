"""Finds the matrices of the routed experts, or of the shared one, and reads them into stacks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._arrays import Array, aligned_empty, stack_experts
from ..activations import HALVES, INTERLEAVED, UNGATED, Activation
from ..formats import UNQUANTIZED, VALUES, WeightFormat
from .family import Mlp
from .readers import DENSE, Component, Reader, Stored, copy_floats
from .tensors import BlockTensors, expect_shape

Convert = Callable[[str, Array], Mapping[str, Array]]


@dataclass(frozen=True)
class _Piece:
    """Some outputs and inputs of the matrix that each expert has under this name."""

    name: str
    shape: tuple[int, int]  # all of its outputs and inputs
    outputs: range
    inputs: range


def _covering(indices: range, step: int) -> slice:
    return slice(indices.start // step, -(-indices.stop // step))


def _allocate(
    weight_format: WeightFormat, count: int, outputs: int, inputs: int, dtype: str
) -> dict[str, Array]:
    specs = weight_format.specs("", count, inputs, outputs)
    return {suffix: aligned_empty(s.shape, s.dtype or dtype) for suffix, s in specs.items()}


def _by_outputs(
    weight_format: WeightFormat, stacks: Mapping[str, Array], index: int
) -> dict[str, Array]:
    """Views of one expert's tensors, with the outputs as their rows."""
    return {
        suffix: np.moveaxis(stacks[suffix][index], tensor.axes.index("n"), 0)
        for suffix, tensor in weight_format.tensors.items()
    }


class StoredExperts:
    """`count` MLPs, or with None the shared expert, whose `width` may be left to its tensors."""

    def __init__(
        self,
        tensors: BlockTensors,
        readers: Sequence[Reader],
        mlps: Sequence[Mlp],
        activation: Activation,
        count: int | None,
        hidden: int,
        width: int | None,
    ) -> None:
        self._tensors, self._readers, self._count, self._hidden = tensors, readers, count, hidden
        self._is_gated = activation.layout != UNGATED
        # If none is whole, the one with the most tensors gives the most helpful error.
        found = {mlp: sum(self._has(name) for name in mlp.names) for mlp in mlps}
        whole = [mlp for mlp in mlps if found[mlp] == len(mlp.names)]
        self.mlp = whole[0] if whole else max(mlps, key=found.__getitem__)
        if width is None:
            width = self._stored_width() if any(found.values()) else 0
        self.width = width
        self.format = UNQUANTIZED
        self.activation = activation
        if not width:  # transformers saves a shared expert of width 0 as empty matrices
            tensors.claim(n for n in self.mlp.names if n in tensors and not tensors[n].size)
            return

        if len(whole) > 1:
            self.mlp = next(filter(self._fits, whole), self.mlp)
        if self._is_gated:
            layout = INTERLEAVED if self.mlp.interleaved else HALVES
            self.activation = Activation(
                activation.name, layout=layout, **dict(activation.parameters)
            )
        elif len(self.mlp.up_gate) == 2:
            raise ValueError(f"{activation.name} has no gate, but the experts have two matrices")
        self.format = self._claim_matrices()

    def up_gate_outputs(self, width: range) -> list[range]:
        """Where one matrix that has both the gate and up has these features."""
        if not self._is_gated:
            return [width]
        if self.mlp.interleaved:
            return [range(2 * width.start, 2 * width.stop)]
        return [width, range(self.width + width.start, self.width + width.stop)]

    def read(
        self,
        names: Sequence[str],
        dtype: str,
        experts: Sequence[int],
        width: range,
        convert: Convert | None,
    ) -> dict[str, Array]:
        """The two matrices' parameters, which get these `names`."""
        convert = convert if self.format is UNQUANTIZED else None
        arrays: dict[str, Array] = {}
        for name, pieces in zip(names, self._pieces(self.mlp, width), strict=True):
            self._check_cuts(pieces)
            arrays |= self._read_stacks(name, pieces, dtype, experts, convert)
        return arrays

    def _claim_matrices(self) -> WeightFormat:
        formats = set()
        for expert in range(self._count or 1):
            for name in (template.format(expert=expert) for template in self.mlp.names):
                reader = self._reader(name)
                self._tensors.claim(component.name(name) for component in reader.components)
                formats.add(reader.format)
        # One stack has one format. Where a quantiser left some matrices out, the rest are decoded.
        return formats.pop() if len(formats) == 1 else UNQUANTIZED

    def _reader(self, name: str) -> Reader:
        for reader in self._readers:
            if all(component.name(name) in self._tensors for component in reader.components):
                return reader
        return DENSE

    def _has(self, template: str) -> bool:
        name = template.format(expert=0)
        return self._reader(name).components[0].name(name) in self._tensors

    def _stored_width(self) -> int:
        down = self._reader(self.mlp.down).components[0]
        elements = self._tensors[down.name(self.mlp.down)].size
        return elements * down.outputs_per_element * down.inputs_per_element // self._hidden

    def _fits(self, mlp: Mlp) -> bool:
        try:
            for pieces in self._pieces(mlp, range(self.width)):
                reader = self._reader(pieces[0].name.format(expert=0))
                self._component(pieces[0], reader.components[0], 0)
        except ValueError:
            return False
        return True

    def _pieces(self, mlp: Mlp, width: range) -> tuple[list[_Piece], list[_Piece]]:
        hidden = range(self._hidden)
        if len(mlp.up_gate) == 2:
            first = [_Piece(name, (self.width, len(hidden)), width, hidden) for name in mlp.up_gate]
        else:
            shape = (self.width * (1 + self._is_gated), len(hidden))
            whole = len(width) == self.width
            parts = [range(shape[0])] if whole else self.up_gate_outputs(width)
            first = [_Piece(mlp.up_gate[0], shape, outputs, hidden) for outputs in parts]
        return first, [_Piece(mlp.down, (len(hidden), self.width), hidden, width)]

    def _check_cuts(self, pieces: Sequence[_Piece]) -> None:
        """Pieces become one matrix, so none may start or meet the next inside a scale's block."""
        outputs = [len(piece.outputs) for piece in pieces[:-1]]
        outputs += [piece.outputs.start for piece in pieces]
        steps = (self.format.output_block, self.format.cut_step)
        for cuts, step in zip((outputs, [pieces[0].inputs.start]), steps, strict=True):
            if misfits := [cut for cut in cuts if cut % step]:
                raise ValueError(
                    f"{self.format.quant_method} checkpoints need the expert width, and each shard "
                    f"of it, to be a multiple of {step}, but it has a boundary at {misfits[0]}"
                )

    def _component(self, piece: _Piece, component: Component, expert: int) -> Stored:
        name = component.name(piece.name.format(expert=expert))
        tensor, full_name = self._tensors[name], self._tensors.full_name(name)
        steps = component.outputs_per_element, component.inputs_per_element
        is_in_out = self._tensors.is_in_out(piece.name)
        shape = [-(-size // step) for size, step in zip(piece.shape, steps, strict=True)]
        rows, columns = shape[::-1] if is_in_out else shape
        if self._count is None or "{expert}" in piece.name:
            expect_shape(full_name, tensor, (rows, columns))
        else:
            if tensor.shape != (self._count * rows, columns):  # as DBRX stacks them
                expect_shape(full_name, tensor, (self._count, rows, columns))
            tensor = tensor.reshape(self._count, rows, columns)[expert]
        part = _covering(piece.outputs, steps[0]), _covering(piece.inputs, steps[1])
        return Stored(full_name, np.asarray(tensor.T if is_in_out else tensor)[part])

    def _fill(self, tensors: Mapping[str, Array], piece: _Piece, expert: int) -> None:
        reader = self._reader(piece.name.format(expert=expert))
        if reader.format is self.format:
            reader.fill(tensors, *(self._component(piece, c, expert) for c in reader.components))
            return
        whole = _Piece(piece.name, piece.shape, *map(range, piece.shape))
        components = [self._component(whole, c, expert) for c in reader.components]
        packed = _by_outputs(reader.format, _allocate(reader.format, 1, *piece.shape, "float32"), 0)
        reader.fill(packed, *components)
        values = reader.decode(packed)[_covering(piece.outputs, 1), _covering(piece.inputs, 1)]
        copy_floats(tensors[VALUES], Stored(components[0].name, values))

    def _read_stacks(
        self,
        name: str,
        pieces: Sequence[_Piece],
        dtype: str,
        experts: Sequence[int],
        convert: Convert | None,
    ) -> dict[str, Array]:
        shape = sum(len(piece.outputs) for piece in pieces), len(pieces[0].inputs)

        def read_into(stacks: Mapping[str, Array], index: int, expert: int) -> None:
            tensors = _by_outputs(self.format, stacks, index)
            parts = {suffix: np.split(tensor, len(pieces)) for suffix, tensor in tensors.items()}
            for i, piece in enumerate(pieces):
                self._fill({suffix: part[i] for suffix, part in parts.items()}, piece, expert)

        if convert is None:  # Each expert is read straight into its place.
            stacks = _allocate(self.format, len(experts), *shape, dtype)

            def read_in_place(index: int) -> dict[str, Array]:
                read_into(stacks, index, experts[index])
                return {}

            stack_experts(read_in_place, range(len(experts)), name)
            return {name + suffix: stack for suffix, stack in stacks.items()}

        def read_and_convert(expert: int) -> Mapping[str, Array]:
            matrix = _allocate(self.format, 1, *shape, dtype)
            read_into(matrix, 0, expert)
            return convert(name, matrix[VALUES][0])

        return stack_experts(read_and_convert, experts, name)
