"""Calls the ops on PyTorch and CuPy tensors, which share one library of kernels.

On a GPU, a short batch takes less time than this Python does, so each step here counts.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any


@functools.cache
def module() -> Any:
    try:
        return importlib.import_module("fastdeploy_moe._dlpack_ops")
    except ModuleNotFoundError as error:
        raise ImportError(
            "PyTorch and CuPy tensors need the DLPack module. Build it in a checkout with "
            "`python setup_ops.py --dlpack`, adding `--cuda` for the GPU kernels."
        ) from error


class _CuPy:
    def __init__(self) -> None:
        importlib.import_module("ml_dtypes")  # teaches NumPy the name "bfloat16"
        self.cupy = importlib.import_module("cupy")

    def export(self, value: Any, in_place: bool) -> Any:
        if not isinstance(value, self.cupy.ndarray):
            return None
        # -1 asks for no synchronisation: the op runs on the stream that made the array.
        return (value if in_place or value.flags.c_contiguous else value.copy()).__dlpack__(
            stream=-1
        )

    def run(self, name: str, arguments: tuple[Any, ...]) -> list[Any]:
        cupy, kernels, made = self.cupy, module(), []

        def allocate(shape: list[int], dtype: str) -> Any:
            made.append(cupy.empty(shape, dtype))
            return made[-1].data.ptr

        with arguments[0].device:
            entry, stream = kernels.OPS[name][0], cupy.cuda.get_current_stream().ptr
            return made[: kernels.run(entry, arguments, self.export, allocate, stream)]


@functools.cache
def _cupy_for(tensor_type: type) -> _CuPy:
    if any(ancestor.__module__.partition(".")[0] == "cupy" for ancestor in tensor_type.__mro__):
        return _CuPy()
    raise TypeError(
        "the first argument must be a Paddle, PyTorch or CuPy tensor, "
        f"but is {tensor_type.__name__}"
    )


def __getattr__(name: str) -> Any:
    """Imports PyTorch's binding on first use, in a way that torch.compile need not trace."""
    if name != "torch_binding":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    globals()[name] = importlib.import_module(f"{__package__}.torch")
    return globals()[name]


_this_module = sys.modules[__name__]


def run(name: str, arguments: tuple[Any, ...]) -> Any:
    tensor_type: type = type(arguments[0])
    if hasattr(tensor_type, "__torch_function__"):
        return _this_module.torch_binding.run(name, arguments)
    return _cupy_for(tensor_type).run(name, arguments)
