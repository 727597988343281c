"""Finds the op library, and loads it into the Paddle that it was built for."""

from __future__ import annotations

import ctypes
import functools
import json
from pathlib import Path
from typing import Any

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


def expect_paddle_built_for() -> None:
    import paddle  # here, since library_path() needs none

    library = library_path()
    record = library.with_name("built_for.json")
    if not (record.exists() and library.exists()):
        raise ImportError(f"fastdeploy_moe in {library.parent} has no built ops. {_REBUILD}")
    built_for = json.loads(record.read_bytes())
    running = {key: getattr(getattr(paddle, "version", None), key, "?") for key in built_for}
    # Paddle's C++ interface changes between releases, and a mismatch can crash the process.
    if running != built_for:
        raise ImportError(
            f"fastdeploy_moe was built for {_describe(built_for)}, "
            f"but {_describe(running)} is installed. {_REBUILD}"
        )


def load() -> list[str]:
    """Registers the ops with Paddle and returns their names."""
    expect_paddle_built_for()
    from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

    return list(load_op_meta_info_and_register_op(str(library_path())))


@functools.cache
def functions() -> ctypes.CDLL:
    """Those of custom_ops/paddle/exports.cc."""
    opened = ctypes.CDLL(str(library_path()))
    opened.fastdeploy_moe_kernel_path.restype = ctypes.c_char_p
    opened.fastdeploy_moe_last_choice.restype = ctypes.c_char_p
    opened.fastdeploy_moe_last_op_time.restype = ctypes.c_int64
    return opened


def kernel_path(place: Any) -> str:
    """The name of the kernels that ops on this Paddle place use."""
    gpu = place.gpu_device_id() if place.is_gpu_place() else -1
    return str(functions().fastdeploy_moe_kernel_path(gpu).decode())


def last_choice() -> tuple[int, str]:
    """When the calling thread's last op on Paddle tensors began, and which kernels it ran."""
    opened = functions()
    return opened.fastdeploy_moe_last_op_time(), opened.fastdeploy_moe_last_choice().decode()
