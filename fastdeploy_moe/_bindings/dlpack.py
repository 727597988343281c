"""Calls the ops on PyTorch and CuPy tensors, which reach the kernels through DLPack.

On a GPU, a short batch takes less time than this Python does, so each step here counts.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

Launch = Callable[[], list[Any]]


class _Torch:
    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")

        def forward(_: Any, launch: Launch, *sources: Any) -> tuple[Any, ...]:
            return tuple(launch())

        def backward(*_: Any) -> None:
            raise RuntimeError("fastdeploy_moe is for inference only: its ops have no gradient")

        # Without it, backward() would take the outputs for constants and silently skip the op.
        steps = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self.inference_only: Any = type("InferenceOnly", (self.torch.autograd.Function,), steps)

    def run(self, op: Any, arguments: Sequence[Any]) -> list[Any]:
        torch, device = self.torch, arguments[0].device
        # torch.cuda.current_stream would take as long as the rest of a small call.
        stream = torch._C._cuda_getCurrentRawStream(device.index) if arguments[0].is_cuda else 0
        exported, sources = list(arguments), []
        for position, value in enumerate(arguments):
            if value is not None and isinstance(value, torch.Tensor):
                if value.requires_grad:
                    sources.append(value)
                    value = value.detach()
                exported[position] = torch.to_dlpack(value.contiguous())

        def launch() -> list[Any]:
            made = []

            def allocate(shape: list[int], dtype: str) -> Any:
                made.append(torch.empty(shape, dtype=getattr(torch, dtype), device=device))
                return made[-1].data_ptr()

            return made[: op(allocate, stream, *exported)]

        if sources and torch.is_grad_enabled():
            return list(self.inference_only.apply(launch, *sources))
        return launch()


class _CuPy:
    def __init__(self) -> None:
        importlib.import_module("ml_dtypes")  # teaches NumPy the name "bfloat16"
        self.cupy = importlib.import_module("cupy")

    def run(self, op: Any, arguments: Sequence[Any]) -> list[Any]:
        cupy, made = self.cupy, []
        # -1 asks for no synchronisation: the op runs on the stream that made the array.
        exported = [
            (value if value.flags.c_contiguous else value.copy()).__dlpack__(stream=-1)
            if isinstance(value, cupy.ndarray)
            else value
            for value in arguments
        ]

        def allocate(shape: list[int], dtype: str) -> Any:
            made.append(cupy.empty(shape, dtype))
            return made[-1].data.ptr

        with arguments[0].device:
            return made[: op(allocate, cupy.cuda.get_current_stream().ptr, *exported)]


_FRAMEWORKS: dict[str, type[_Torch | _CuPy]] = {"torch": _Torch, "cupy": _CuPy}


@functools.cache
def module() -> Any:
    try:
        return importlib.import_module("fastdeploy_moe._dlpack_ops")
    except ModuleNotFoundError as error:
        raise ImportError(
            "PyTorch and CuPy tensors need the DLPack module. Build it in a checkout with "
            "`python setup_ops.py --dlpack`, adding `--cuda` for the GPU kernels."
        ) from error


@functools.cache
def _framework_of(tensor_type: type) -> _Torch | _CuPy:
    for ancestor in tensor_type.__mro__:
        if framework := _FRAMEWORKS.get(ancestor.__module__.partition(".")[0]):
            return framework()
    raise TypeError(
        "the first argument must be a Paddle, PyTorch or CuPy tensor, "
        f"but is {tensor_type.__name__}"
    )


def run(name: str, *arguments: Any) -> list[Any]:
    tensor_type: type = type(arguments[0])
    return _framework_of(tensor_type).run(getattr(module(), name), arguments)
