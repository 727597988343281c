"""The tensors of one decoder layer's MoE block, under the short names that its family uses."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from .._arrays import Array
from .family import Family, InOut, OutIn
from .files import Checkpoint


def expect_shape(name: str, tensor: Array, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise ValueError(
            f"{name} must have shape {list(shape)} by config.json, but has {list(tensor.shape)}"
        )


class BlockTensors:
    """Knows which tensors have been claimed, so that none is left out unnoticed."""

    def __init__(self, checkpoint: Checkpoint, family: Family, layer: int) -> None:
        self._checkpoint, self._family = checkpoint, family
        root, self._names = self._find_layer(layer)
        self._unclaimed = set(self._names)
        self._full_names = {short: full for full, short in self._names.items()}
        self._prefix = f"{root}{layer}.{family.block[0]}"
        self.router = self.choose(family.router)
        self.in_paddle_order = root in family.paddle_roots or checkpoint.is_in_paddle_order(
            self.full_name(self.router)
        )

    def __contains__(self, name: str) -> bool:
        return name in self._full_names

    def __getitem__(self, name: str) -> Array:
        return self._checkpoint.tensor(self.full_name(name))

    def full_name(self, name: str) -> str:
        return self._full_names.get(name, self._prefix + name)

    def is_in_out(self, name: str) -> bool:
        return isinstance(name, InOut) or (self.in_paddle_order and not isinstance(name, OutIn))

    def choose(self, names: Sequence[str]) -> str:
        """Claims the first of these that is present."""
        name = next(filter(self.__contains__, names), names[0])
        self.claim([name])
        return name

    def claim(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self:
                raise ValueError(f"{self._checkpoint.source} has no tensor {self.full_name(name)}")
            self._unclaimed.discard(self.full_name(name))

    def refuse_unclaimed(self, left_out: tuple[str, ...]) -> None:
        for name in sorted(self._unclaimed):
            if not self._names[name].startswith(left_out):
                raise ValueError(
                    f"{self._checkpoint.source} has the tensor {name}, "
                    "which the layer that config.json describes has no place for"
                )

    def _find_layer(self, layer: int) -> tuple[str, dict[str, str]]:
        """The root of the decoder layers, and the block's short names by their full names."""
        family, source = self._family, self._checkpoint.source
        signs = {*family.router, *(mlp.down.format(expert=0) for mlp in family.experts)}
        for root in family.roots:
            layers = self._blocks_under(root)
            sparse = sorted(
                i for i, names in layers.items() if not signs.isdisjoint(names.values())
            )
            if layer in sparse:
                return root, layers[layer]
            if sparse:
                problem = "is dense, with no experts" if layer in layers else "does not exist"
                raise ValueError(
                    f"layer {layer} of {source} {problem}: its MoE layers are {sparse}"
                )
        expected = f"{family.roots[0]}{layer}.{family.block[0]}{family.router[0]}"
        raise ValueError(f"{source} has no MoE layer, and so no tensor such as {expected}")

    def _blocks_under(self, root: str) -> dict[int, dict[str, str]]:
        block = "|".join(map(re.escape, self._family.block))
        pattern = re.compile(rf"{re.escape(root)}(\d+)\.({block})?(.*)")
        layers: dict[int, dict[str, str]] = defaultdict(dict)
        for match in filter(None, map(pattern.match, self._checkpoint.files)):
            names = layers[int(match[1])]
            if match[2] is not None or match[3].startswith(self._family.beside):
                names[match[0]] = match[3]
        return layers
