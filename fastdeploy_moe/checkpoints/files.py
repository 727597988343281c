"""The files of a checkpoint, in a folder or on the Hugging Face Hub, fetched only when needed."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from .._arrays import Array

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"}


class Checkpoint:
    """`config` is the parsed config.json, and `files` names the file that holds each tensor."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source = os.fspath(source)
        self._folder = Path(self.source).expanduser()
        self._revision = revision
        self._headers: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        self._on_hub = isinstance(source, str) and not self._folder.exists()
        if not self._on_hub and not self._folder.is_dir():
            raise FileNotFoundError(f"source must be a folder or a model id, but is {self.source}")

        self.config = self._read_json(self.path("config.json"))
        self.files: dict[str, str]
        if index := self._find(_INDEX):
            self.files = self._read_json(index).get("weight_map", {})
        else:
            self.files = dict.fromkeys(self._header(_SINGLE_FILE)[2], _SINGLE_FILE)

    def path(self, file: str) -> Path:
        if path := self._find(file):
            return path
        raise FileNotFoundError(f"{self.source} has no {file}")

    def tensor(self, name: str) -> Array:
        """A read-only map of the file: only the part that is used is read, and only while held."""
        if name not in self.files:
            raise ValueError(f"{self.source} has no tensor {name}")
        path, data_start, entries = self._header(self.files[name])
        if name not in entries:
            raise ValueError(f"{path} has no tensor {name}, although {_INDEX} says so")
        entry = entries[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} must be {' or '.join(_DTYPES)}, but is {entry['dtype']}")
        offset = data_start + entry["data_offsets"][0]
        return np.memmap(
            path, np.dtype(_DTYPES[entry["dtype"]]), "r", offset, tuple(entry["shape"])
        )

    def _find(self, file: str) -> Path | None:
        if not self._on_hub:
            return self._folder / file if (self._folder / file).is_file() else None
        import huggingface_hub as hub  # slow to import, and a folder does not need it
        from huggingface_hub import errors

        try:
            return Path(hub.hf_hub_download(self.source, file, revision=self._revision))
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.source} is not a folder, and as a Hugging Face model id: {error}"
            ) from error
        except errors.EntryNotFoundError as error:
            # Offline, a file that is absent cannot be told from one that is not in the cache.
            if isinstance(error, errors.LocalEntryNotFoundError) and file != _INDEX:
                raise
            return None

    def _header(self, file: str) -> tuple[Path, int, dict[str, Any]]:
        if file not in self._headers:
            path = self.path(file)
            # The library validates the file, but cannot give FP8 to NumPy. So we map it ourselves.
            try:
                safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is cut off or is not safetensors: {error}") from error
            with path.open("rb") as stream:
                entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                entries.pop("__metadata__", None)
                self._headers[file] = path, stream.tell(), entries
        return self._headers[file]

    @staticmethod
    def _read_json(path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, but holds {type(content).__name__}")
        return content
