"""Finds the op library, and loads it into the Paddle that it was built for."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

_REBUILD = (
    "Rebuild it in this environment, from its source folder or git URL: "
    "pip install --force-reinstall --no-deps --no-cache-dir ."
)


def library_path() -> Path:
    """The shared library that a C++ predictor loads to get the ops."""
    return Path(__file__).parent.with_name("libfastdeploy_moe.so")


def _describe(release: dict[str, str]) -> str:
    cuda = release["cuda_version"]
    device = "CPU" if cuda == "False" else f"CUDA {cuda}"
    return f"Paddle {release['full_version']} ({device}, commit {release['commit'][:7]})"


def load() -> list[str]:
    """Registers the ops with Paddle and returns their names."""
    library = library_path()
    record = library.with_name("built_for.json")
    if not (record.exists() and library.exists()):
        raise ImportError(f"fastdeploy_moe in {library.parent} has no built ops. {_REBUILD}")
    built_for = json.loads(record.read_bytes())
    running = {key: getattr(paddle.version, key) for key in built_for}
    # Paddle's C++ interface changes between releases, and a mismatch can crash the process.
    if running != built_for:
        raise ImportError(
            f"fastdeploy_moe was built for {_describe(built_for)}, "
            f"but {_describe(running)} is installed. {_REBUILD}"
        )
    return list(load_op_meta_info_and_register_op(str(library)))


def kernel_path(place: Any) -> str:
    """The name of the kernels that ops on this Paddle place use."""
    function = ctypes.CDLL(str(library_path())).fastdeploy_moe_kernel_path
    function.restype = ctypes.c_char_p
    return str(function(place.gpu_device_id() if place.is_gpu_place() else -1).decode())
