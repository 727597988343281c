"""Calls the ops on PyTorch and CuPy tensors, which reach the kernels through DLPack."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

Launch = Callable[[], list[Any]]


@functools.cache
def _gradient_refuser() -> Any:
    """PyTorch would take the outputs for constants, and backward() would silently skip the op."""

    def forward(_: Any, launch: Launch, *sources: Any) -> tuple[Any, ...]:
        return tuple(launch())

    def backward(*_: Any) -> None:
        raise RuntimeError("fastdeploy_moe is for inference only: its ops have no gradient")

    steps = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("InferenceOnly", (importlib.import_module("torch").autograd.Function,), steps)


class _Torch:
    def __init__(self, like: Any) -> None:
        self.torch = importlib.import_module("torch")
        self.device = like.device
        self.stream = self.torch.cuda.current_stream(like.device).cuda_stream if like.is_cuda else 0
        self.allocations: list[Any] = []
        self.gradient_sources: list[Any] = []

    def export(self, value: Any) -> Any:
        if not isinstance(value, self.torch.Tensor):
            return value
        if value.requires_grad:
            self.gradient_sources.append(value)
            value = value.detach()
        return self.torch.utils.dlpack.to_dlpack(value.contiguous())

    def allocate(self, shape: list[int], dtype: str) -> int:
        tensor = self.torch.empty(shape, dtype=getattr(self.torch, dtype), device=self.device)
        self.allocations.append(tensor)
        return int(tensor.data_ptr())

    def record(self, launch: Launch) -> list[Any]:
        if self.gradient_sources and self.torch.is_grad_enabled():
            return list(_gradient_refuser().apply(launch, *self.gradient_sources))
        return launch()


class _CuPy:
    def __init__(self, like: Any) -> None:
        importlib.import_module("ml_dtypes")  # teaches NumPy the name "bfloat16"
        self.cupy = importlib.import_module("cupy")
        self.device = like.device
        self.stream = self.cupy.cuda.get_current_stream(like.device.id).ptr
        self.allocations: list[Any] = []

    def export(self, value: Any) -> Any:
        if not isinstance(value, self.cupy.ndarray):
            return value
        # -1 asks for no synchronisation: the op runs on the stream that made the array.
        return (value if value.flags.c_contiguous else value.copy()).__dlpack__(stream=-1)

    def allocate(self, shape: list[int], dtype: str) -> int:
        with self.device:
            self.allocations.append(self.cupy.empty(shape, dtype))
        return int(self.allocations[-1].data.ptr)

    def record(self, launch: Launch) -> list[Any]:
        return launch()


_FRAMEWORKS: dict[str, type[_Torch | _CuPy]] = {"torch": _Torch, "cupy": _CuPy}


def module() -> Any:
    try:
        return importlib.import_module("fastdeploy_moe._dlpack_ops")
    except ModuleNotFoundError as error:
        raise ImportError(
            "PyTorch and CuPy tensors need the DLPack module. Build it in a checkout with "
            "`python setup_ops.py --dlpack`, adding `--cuda` for the GPU kernels."
        ) from error


def _framework_of(tensor: Any, name: str = "the first argument") -> _Torch | _CuPy:
    for ancestor in type(tensor).__mro__:
        if framework := _FRAMEWORKS.get(ancestor.__module__.partition(".")[0]):
            return framework(tensor)
    raise TypeError(
        f"{name} must be a Paddle, PyTorch or CuPy tensor, but is {type(tensor).__name__}"
    )


def run(name: str, *arguments: Any) -> list[Any]:
    framework = _framework_of(arguments[0])
    op = getattr(module(), name)
    exported = [framework.export(argument) for argument in arguments]

    def launch() -> list[Any]:
        outputs = op(framework.allocate, framework.stream, *exported)
        # The autograd graph may keep `launch`, but should not keep the workspace.
        allocations, framework.allocations = framework.allocations, []
        return allocations[:outputs]

    return framework.record(launch)


def router_logits(x: Any, gate_weight: Any) -> Any:
    if type(framework := _framework_of(x)) is not type(_framework_of(gate_weight, "gate_weight")):
        raise TypeError("x and gate_weight must be tensors of one framework")
    if gate_weight.device != x.device:
        raise ValueError(
            f"gate_weight must be on {x.device} like x, but is on {gate_weight.device}"
        )
    if isinstance(framework, _CuPy):
        return x.astype("float32") @ gate_weight
    with framework.torch.autocast(x.device.type, enabled=False):
        return x.float() @ gate_weight
