"""Reads a layer's parameters, or a shard's, from a model's checkpoint or from a saved layer."""

from __future__ import annotations

import os
from typing import Any

from .. import checkpoints
from .._arrays import Array
from ..config import DTYPES, LayerConfig, LayerFormats, dtype_name
from ..formats import NO_GROUPS, WeightFormat, weight_format


class Source:
    """`config`, `formats` and `dtype` are those that the layer will have. Nothing is read yet."""

    config: LayerConfig

    def __init__(
        self,
        source: str | os.PathLike[str],
        layer: int | None,
        revision: str | None,
        dtype: Any,
        quant_method: str | None,
        group_size: int | None,
    ) -> None:
        if quant_method is None and group_size not in (None, NO_GROUPS):
            raise ValueError(f"group_size={group_size!r} needs a quant_method, but that is None")
        wanted = None if quant_method is None else weight_format(quant_method, group_size)
        self._block = checkpoints.Block(source, layer, revision)
        self.config = self._block.config
        self.dtype = dtype_name(DTYPES[0] if dtype is None else dtype)
        self._stored = LayerFormats(*map(weight_format, self._block.formats))
        if not self.config.shared_intermediate_size:
            self._stored = LayerFormats(self._stored.routed, self._stored.routed)
        self.formats = LayerFormats(*(_target(stored, wanted) for stored in self._stored))
        self.config.check_sizes(self.formats)

    def read(self, shard: Any = None) -> dict[str, Array]:
        def quantize(name: str, matrix: Array) -> dict[str, Array]:
            return self.formats.of(name).quantize(name, matrix)

        return self._block.read(
            self.dtype, shard, None if self.formats == self._stored else quantize
        )


def _target(stored: WeightFormat, wanted: WeightFormat | None) -> WeightFormat:
    if wanted is not None and stored.is_quantized and wanted is not stored:
        raise ValueError(
            f"the experts are already quantised, with {stored}, so they cannot be given {wanted}"
        )
    return wanted or stored
