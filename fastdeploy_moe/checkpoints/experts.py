"""Finds the matrices of the routed experts, or of the shared one, and reads them into stacks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._arrays import Array, aligned_empty, stack_experts
from ..activations import HALVES, INTERLEAVED, UNGATED, Activation
from ..formats import UNQUANTIZED, VALUES, WeightFormat
from .family import Mlp
from .readers import DENSE, WHOLE, Component, Reader, Stored, copy_floats
from .tensors import BlockTensors, expect_shape

Convert = Callable[[str, Array], Mapping[str, Array]]


@dataclass(frozen=True)
class _Piece:
    """Some outputs and inputs of the matrix that each expert has under this name."""

    name: str
    shape: tuple[int, int]  # all of its outputs and inputs
    outputs: range
    inputs: range


def _whole(name: str, shape: tuple[int, int]) -> _Piece:
    return _Piece(name, shape, *map(range, shape))


def _covering(indices: range, step: int) -> slice:
    if step == WHOLE:
        return slice(None)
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
        transposed: bool,
    ) -> dict[str, Array]:
        """The two matrices' parameters, which get these `names`."""
        convert = convert if self.format is UNQUANTIZED else None
        arrays: dict[str, Array] = {}
        self.format.check_size("the experts' width", len(width))
        self.format.check_size("hidden_size", self._hidden)
        for name, pieces in zip(names, self._pieces(self.mlp, width), strict=True):
            self._check_cuts(pieces)
            arrays |= self._read_stacks(name, pieces, dtype, experts, convert, transposed)
        return arrays

    def _claim_matrices(self) -> WeightFormat:
        formats, pieces = set(), self._whole_pieces(self.mlp)
        for expert, piece in itertools.product(range(self._count or 1), pieces):
            reader, name = self._reader(piece, expert), piece.name.format(expert=expert)
            self._tensors.claim(component.name(name) for component in reader.components)
            extras = (extra.name(name) for extra in reader.extras)
            self._tensors.claim(filter(self._tensors.__contains__, extras))
            formats.add(reader.format)
        # One stack has one format. Where a quantiser left some matrices out, the rest are decoded.
        return formats.pop() if len(formats) == 1 else UNQUANTIZED

    def _readers_of(self, name: str) -> list[Reader]:
        """Those that find all of their components, and need as many as any other."""
        found = [
            reader
            for reader in self._readers
            if all(component.name(name) in self._tensors for component in reader.components)
        ] or [self._closest_reader(name)]
        return [reader for reader in found if len(reader.components) == len(found[0].components)]

    def _closest_reader(self, name: str) -> Reader:
        """For a matrix that lacks a tensor, so that the error names it."""
        started = (r for r in self._readers if r.components[0].name(name) in self._tensors)
        return next(started, DENSE)

    def _reader(self, piece: _Piece, expert: int) -> Reader:
        """Where the names leave a choice, the shapes and dtypes make it."""
        first, *others = readers = self._readers_of(piece.name.format(expert=expert))
        fitting = (r for r in readers if self._can_read(piece, r.components, expert))
        return next(fitting, first) if others else first

    def _can_read(self, piece: _Piece, components: Sequence[Component], expert: int) -> bool:
        try:
            for component in components:
                self._component(piece, component, expert)
        except ValueError:
            return False
        return True

    def _has(self, template: str) -> bool:
        name = template.format(expert=0)
        return self._readers_of(name)[0].components[0].name(name) in self._tensors

    def _stored_width(self) -> int:
        name, widths = self.mlp.down, []
        for reader in self._readers_of(name):
            down = reader.components[0]
            elements = self._tensors[down.name(name)].size
            width = elements * down.outputs_per_element * down.inputs_per_element // self._hidden
            if self._can_read(_whole(name, (self._hidden, width)), reader.components, 0):
                return width
            widths.append(width)
        return widths[0]

    def _fits(self, mlp: Mlp) -> bool:
        return all(
            self._can_read(piece, self._reader(piece, 0).components[:1], 0)
            for piece in self._whole_pieces(mlp)
        )

    def _whole_pieces(self, mlp: Mlp) -> list[_Piece]:
        return [*itertools.chain(*self._pieces(mlp, range(self.width)))]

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
        if component.dtypes and tensor.dtype.name not in component.dtypes:
            raise ValueError(
                f"{full_name} must be {component.dtypes[0]} by config.json, but is {tensor.dtype}"
            )
        steps = component.outputs_per_element, component.inputs_per_element
        is_in_out = component.is_in_out or self._tensors.is_in_out(piece.name)
        shape = [-(-size // (step or size)) for size, step in zip(piece.shape, steps, strict=True)]
        rows, columns = shape[::-1] if is_in_out else shape
        stack = () if self._count is None or "{expert}" in piece.name else (self._count,)
        cut = component.last_axis
        expected = (*stack, rows, *((columns // cut, cut) if cut else (columns,)))
        lacks_ones = WHOLE in steps and tensor.squeeze().shape == tuple(
            n for n in expected if n > 1
        )
        is_dbrx_stack = [tensor.shape] == [(count * rows, columns) for count in stack]
        if not lacks_ones and not is_dbrx_stack:
            expect_shape(full_name, tensor, expected)
        tensor = np.asarray(tensor).reshape(-1, rows, columns)[expert if stack else 0]
        part = _covering(piece.outputs, steps[0]), _covering(piece.inputs, steps[1])
        return Stored(full_name, (tensor.T if is_in_out else tensor)[part])

    def _fill(self, tensors: Mapping[str, Array], piece: _Piece, expert: int) -> None:
        reader = self._reader(piece, expert)
        is_packed = reader.format is self.format
        wanted = piece if is_packed else _whole(piece.name, piece.shape)
        components = [self._component(wanted, c, expert) for c in reader.components]
        for name_of, check in reader.extras:
            if check and (name := name_of(piece.name.format(expert=expert))) in self._tensors:
                check(Stored(self._tensors.full_name(name), self._tensors[name]), piece.shape)
        if is_packed:
            reader.fill(tensors, *components)
            return
        for size in piece.shape:
            reader.format.check_size(f"each side of {components[0].name}", size)
        packed = _by_outputs(reader.format, _allocate(reader.format, 1, *piece.shape, "float32"), 0)
        reader.fill(packed, *components)
        values = reader.decode(packed, piece.shape[1])
        part = _covering(piece.outputs, 1), _covering(piece.inputs, 1)
        copy_floats(tensors[VALUES], Stored(components[0].name, values[part]))

    def _read_stacks(
        self,
        name: str,
        pieces: Sequence[_Piece],
        dtype: str,
        experts: Sequence[int],
        convert: Convert | None,
        transposed: bool,
    ) -> dict[str, Array]:
        shape = sum(len(piece.outputs) for piece in pieces), len(pieces[0].inputs)

        def read_into(stacks: Mapping[str, Array], index: int, expert: int) -> None:
            tensors = _by_outputs(self.format, stacks, index)
            parts = {suffix: np.split(tensor, len(pieces)) for suffix, tensor in tensors.items()}
            for i, piece in enumerate(pieces):
                self._fill({suffix: part[i] for suffix, part in parts.items()}, piece, expert)

        if convert is None:  # Each expert is read straight into its place.
            if transposed and self.format is UNQUANTIZED:
                stacks = {VALUES: aligned_empty((len(experts), *shape), dtype).swapaxes(1, 2)}
            else:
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
