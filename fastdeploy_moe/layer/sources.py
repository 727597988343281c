"""Reads a layer's parameters, or a shard's, from a model's checkpoint or from a saved layer."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import checkpoints
from .._arrays import Array, aligned_empty, stack_experts
from ..config import DTYPES, MATRICES, SCALES, LayerConfig, LayerFormats, dtype_name
from ..formats import NO_GROUPS, WeightFormat, weight_format
from . import fitting, saved


class Source(NamedTuple):
    """The layer that a load will make. `read` takes a shard, or None for the whole layer."""

    config: LayerConfig
    formats: LayerFormats
    dtype: str
    read: Callable[[Any], dict[str, Array]]


def open_source(
    source: str | os.PathLike[str],
    layer: int | None,
    revision: str | None,
    dtype: Any,
    quant_method: str | None,
    group_size: int | None,
    zero_points: bool = False,
    on_cpu: bool = False,
) -> Source:
    """Reads no weights. For a layer `on_cpu`, matrices may come as transposed views."""
    if quant_method is None and group_size not in (None, NO_GROUPS):
        raise ValueError(f"group_size={group_size!r} needs a quant_method, but that is None")
    if quant_method is None and zero_points:
        raise ValueError("zero_points needs a quant_method, but that is None")
    dtype = None if dtype is None else dtype_name(dtype)

    def target(config: LayerConfig, stored: LayerFormats) -> LayerFormats:
        routed, shared = (
            _target(record, quant_method, group_size, zero_points) for record in stored
        )
        formats = LayerFormats(routed, shared if config.shared_intermediate_size else routed)
        config.check_sizes(formats)
        return formats

    folder = Path(source).expanduser()
    is_saved_layer = (folder / saved.DESCRIPTION).is_file()
    if layer is None:
        if is_saved_layer:
            return _saved_layer(folder, dtype, target)
        if not folder.is_dir():
            raise FileNotFoundError(
                f"{source} is not a folder. If it is a model id, give layer too"
            )
        raise ValueError(
            f"{source} has no {saved.DESCRIPTION}, so it holds no saved layer: "
            "for a model's checkpoint, give the decoder layer's index as layer"
        )
    if is_saved_layer and not (folder / "config.json").exists():
        raise ValueError(f"{source} holds one saved layer, so layer must be None, but is {layer!r}")
    return _model_block(
        checkpoints.Block(source, layer, revision), dtype or DTYPES[0], target, on_cpu
    )


Target = Callable[[LayerConfig, LayerFormats], LayerFormats]


def _target(
    stored: WeightFormat, quant_method: str | None, group_size: int | None, zero_points: bool
) -> WeightFormat:
    if quant_method is None:
        return stored
    if quant_method in stored.names:  # what is not asked for stays
        group_size, zero_points = group_size or stored.group_size, zero_points or stored.zero_points
    wanted = weight_format(quant_method, group_size, zero_points)
    if stored.is_quantized and wanted is not stored:
        raise ValueError(
            f"the experts are already quantised, with {stored}, so they cannot be given {wanted}"
        )
    return wanted


def _model_block(block: checkpoints.Block, dtype: str, target: Target, on_cpu: bool) -> Source:
    stored = block.formats
    formats = target(block.config, stored)

    def quantize(name: str, matrix: Array) -> dict[str, Array]:
        record = formats.of(name)
        return record.quantize(name, matrix) if record.is_quantized else {name: matrix}

    convert = None if formats == stored else quantize

    def read(shard: Any) -> dict[str, Array]:
        # Only in bfloat16 is [E,N,K] the faster layout on the CPU.
        return block.read(dtype, shard, convert, on_cpu and not shard and dtype == "bfloat16")

    return Source(block.config, formats, dtype, read)


def _saved_layer(folder: Path, dtype: str | None, target: Target) -> Source:
    config, stored, stored_dtype, arrays = saved.load(folder)
    specs = fitting.possible_specs(config, stored)
    try:
        fitting.check_tensors(fitting.specs_of(arrays), specs, stored, stored_dtype)
        for name in SCALES & arrays.keys():
            fitting.check_finite(name, arrays[name])
    except ValueError as error:
        raise ValueError(f"in the layer saved in {folder}, {error}") from None
    formats, dtype = target(config, stored), dtype or stored_dtype

    def cast(name: str, array: Array) -> Array:
        return array if specs[name].dtype else fitting.cast(name, array, dtype)

    def quantize(name: str, shard: Any, expert: int) -> dict[str, Array]:
        matrix = arrays[name][expert : expert + 1]
        matrix = shard.take_width(name, matrix) if shard else matrix
        return formats.of(name).quantize(name, cast(name, matrix)[0])

    def read(shard: Any) -> dict[str, Array]:
        result: dict[str, Array] = {}
        for name in filter(shard.holds, arrays) if shard else arrays:
            if name in MATRICES and formats.of(name) is not stored.of(name):
                count = len(arrays[name])
                experts = shard.experts if shard and count > 1 else range(count)
                result |= stack_experts(functools.partial(quantize, name, shard), experts, name)
            else:
                part = cast(name, shard.take(name, arrays[name], stored) if shard else arrays[name])
                result[name] = aligned_empty(part.shape, part.dtype)
                np.copyto(result[name], part)
        return result

    return Source(config, formats, dtype, read)
