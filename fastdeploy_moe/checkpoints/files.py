"""The config and the tensors of a checkpoint, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from .._arrays import Array
from .hub import hub_model

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OTHER_WEIGHT_FILES = {
    "*.pdparams": "a pickle: save it with safe_serialization=True",
    "pytorch_model*.bin": "a pickle: save it again with transformers 5",
    "model.tp*.safetensors": "one rank's part: save it with merge_tensor_parallel=True",
}
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "U16": "bfloat16",  # as Paddle hands it to NumPy
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}


class _Header(NamedTuple):
    path: Path
    data_start: int
    entries: dict[str, Any]
    metadata: dict[str, str]


class Checkpoint:
    """`config` is the parsed config.json, and `files` names the file that holds each tensor."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source = os.fspath(source)
        self._folder = Path(self.source).expanduser()
        self._headers: dict[str, _Header] = {}
        on_hub = isinstance(source, str) and not self._folder.exists()
        if not on_hub and not self._folder.is_dir():
            raise FileNotFoundError(f"source must be a folder or a model id, but is {self.source}")
        self._hub = hub_model(self.source, revision) if on_hub else None
        self.config = _read_json(self.path("config.json"))
        self.files = self._list_tensors()

    def path(self, file: str) -> Path:
        if path := self._find(file):
            return path
        raise FileNotFoundError(f"{self.source} has no {file}")

    def optional_json(self, file: str) -> dict[str, Any] | None:
        return _read_json(path) if (path := self._find(file)) else None

    def tensor(self, name: str) -> Array:
        """A read-only map of the file: only the part that is used is read, and only while held."""
        if name not in self.files:
            raise ValueError(f"{self.source} has no tensor {name}")
        path, data_start, entries, _ = self._header(self.files[name])
        if name not in entries:
            raise ValueError(f"{path} has no tensor {name}, although {_INDEX} says so")
        entry = entries[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} has the dtype {entry['dtype']}, which is not supported")
        dtype, shape = np.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
        if 0 in shape:  # which cannot be mapped
            return np.empty(shape, dtype)
        return np.memmap(path, dtype, "r", data_start + entry["data_offsets"][0], shape)

    def is_in_paddle_order(self, name: str) -> bool:
        """Whether PaddleFormers saved this tensor with save_to_hf=False."""
        # The config's marks alone would not do: they outlive a later save in the other order.
        marked = "paddleformers_version" in self.config or self.config.get("source") == "paddle"
        return marked and self._header(self.files[name]).metadata.get("format") == "np"

    def _find(self, *files: str) -> Path | None:
        if self._hub:
            return self._hub.find(*files)
        return next((self._folder / f for f in files if (self._folder / f).is_file()), None)

    def _list_tensors(self) -> dict[str, str]:
        """A folder that was saved to twice may have both kinds of file: its writer's rule holds."""
        if "paddleformers_version" in self.config and (index := self._find(_INDEX)):
            files = _read_index(index)
            if self._hub or all(map(self._find, set(files.values()))):
                return files
        named = self.config.get("transformers_weights")
        path = self.path(str(named)) if named else self._find(_SINGLE_FILE, _INDEX)
        if path is None:
            raise self._no_weights()
        if path.suffix == ".json":
            return _read_index(path)
        file = named or _SINGLE_FILE
        return dict.fromkeys(self._header(file).entries, file)

    def _no_weights(self) -> Exception:
        for pattern, problem in _OTHER_WEIGHT_FILES.items():
            for path in sorted(self._folder.glob(pattern)):
                return ValueError(f"{self.source} has no {_SINGLE_FILE}, and {path} is {problem}")
        return FileNotFoundError(f"{self.source} has no {_SINGLE_FILE} or {_INDEX}")

    def _header(self, file: str) -> _Header:
        if file not in self._headers:
            self._headers[file] = _read_header(self.path(file))
        return self._headers[file]


def map_tensors(path: Path) -> dict[str, Array]:
    """All of a safetensors file, as read-only maps."""
    _, data_start, entries, _ = _read_header(path)
    data = np.memmap(path, np.uint8, "r", data_start)
    return {
        name: data[slice(*e["data_offsets"])].view(_DTYPES[e["dtype"]]).reshape(e["shape"])
        for name, e in entries.items()
    }


def _read_header(path: Path) -> _Header:
    # The library validates the file, but cannot give FP8 to NumPy. So we map it ourselves.
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or is not safetensors: {error}") from error
    with path.open("rb") as stream:
        entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        metadata = entries.pop("__metadata__", None) or {}
        return _Header(path, stream.tell(), entries, metadata)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds {type(content).__name__}")
    return content


def _read_index(path: Path) -> dict[str, str]:
    files = _read_json(path).get("weight_map")
    if not (files and isinstance(files, dict) and all(type(f) is str for f in files.values())):
        raise ValueError(
            f"the weight_map of {path} must name each tensor's file, but is {files!r:.80}"
        )
    return files
