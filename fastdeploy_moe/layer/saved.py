"""The folder that `save_pretrained` writes: a JSON file, and the safetensors file that it names."""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from .._arrays import Array
from ..activations import Activation
from ..checkpoints.files import map_tensors
from ..config import SHARED, LayerConfig, LayerFormats, dtype_name
from ..formats import WeightFormat, weight_format

DESCRIPTION = "fused_moe.json"
_FORMAT_VERSION = 1
_ACTIVATIONS = ("activation", "shared_activation")
_WEIGHTS = "fused_moe-{}.safetensors"
_DRAFTS = ".fused_moe.tmp"
_TOKEN_BYTES = 6


def save(
    folder: str | os.PathLike[str],
    config: LayerConfig,
    formats: LayerFormats,
    dtype: str,
    arrays: Mapping[str, Array],
) -> None:
    """The weights get a new name, so one rename of the JSON file replaces the whole layer."""
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    weights = _WEIGHTS.format(secrets.token_hex(_TOKEN_BYTES))
    activations = {
        name: Activation.of(value).keywords
        for name in _ACTIVATIONS
        if (value := getattr(config, name))
    }
    description = {
        "format_version": _FORMAT_VERSION,
        "options": vars(config) | activations,
        "dtype": dtype,
        **formats.routed.keywords,
        **{SHARED + name: value for name, value in formats.shared.keywords.items()},
        "weights": weights,
        "parameters": list(arrays),
    }
    text = json.dumps(description, indent=2, default=np.generic.item)
    with _locked(folder, fcntl.LOCK_EX):
        (drafts := folder / _DRAFTS).mkdir(exist_ok=True)  # a killed save leaves it behind
        try:
            (drafts / DESCRIPTION).write_text(text + "\n", "utf-8")
            _write(drafts / weights, arrays)
            shutil.copymode(drafts / DESCRIPTION, drafts / weights)  # not for the owner alone
            for name in (weights, DESCRIPTION):
                _flush(drafts / name)
                (drafts / name).replace(folder / name)
                _flush(folder)
        finally:
            shutil.rmtree(drafts)
        for file in folder.glob(_WEIGHTS.format("[0-9a-f]" * 2 * _TOKEN_BYTES)):
            if file.name != weights:
                file.unlink()


def _write(path: Path, arrays: Mapping[str, Array]) -> None:
    # The library writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(contiguous, path)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from error


def load(folder: Path) -> tuple[LayerConfig, LayerFormats, str, dict[str, Array]]:
    """The arrays are maps of the file: only the parts that are used are read."""
    with _locked(folder, fcntl.LOCK_SH):
        path = folder / DESCRIPTION
        try:
            description = json.loads(path.read_bytes())
            if (version := description["format_version"]) != _FORMAT_VERSION:
                raise ValueError(
                    f"its format_version is {version!r}, and this release of fastdeploy_moe reads "
                    f"{_FORMAT_VERSION}"
                )
            options = description["options"]
            for name in _ACTIVATIONS:
                if isinstance(options[name], dict):
                    options[name] = Activation(**options[name])
            config, dtype = LayerConfig(**options), dtype_name(description["dtype"])
            formats = LayerFormats(_format_in(description, ""), _format_in(description, SHARED))
            weights = folder / Path(description["weights"]).name
            names = set(description["parameters"])
        except KeyError as error:
            raise ValueError(f"{path} has no entry {error}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be read: {error}") from None
        arrays = map_tensors(weights)
    if strays := names ^ arrays.keys():
        raise ValueError(f"only one of {path} and {weights.name} has the tensor {min(strays)}")
    return config, formats, dtype, arrays


def _format_in(description: Mapping[str, Any], prefix: str) -> WeightFormat:
    return weight_format(
        description[f"{prefix}quant_method"],
        description[f"{prefix}group_size"],
        description.get(f"{prefix}zero_points", False),
    )


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    """A save deletes earlier weights, which another process may be writing or about to open."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, kind)
        yield


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
