"""Calls the ops on PyTorch tensors.

An eager call goes straight to C++. One that is traced, or has tensors of an unusual kind, goes
through `torch.ops.fastdeploy_moe`, where importing this module registers every op.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .symbolic_shapes import Inference

_NAMESPACE = "fastdeploy_moe"


def _load() -> tuple[Any, Any]:
    """PyTorch's C++ interface changes between releases, and a mismatch can crash the process."""
    rebuild = (
        "Build it in this environment, from its source folder or git URL: "
        'pip install --force-reinstall --no-deps --no-cache-dir ".[torch]"'
    )
    try:
        kernels = importlib.import_module("fastdeploy_moe._dlpack_ops")
        binding = importlib.import_module("fastdeploy_moe._torch_ops")
    except ImportError as error:
        raise ImportError(
            f"fastdeploy_moe has no binding for PyTorch {torch.__version__}. {rebuild}"
        ) from error
    if not torch.__version__.startswith(binding.TORCH_VERSION):
        raise ImportError(
            f"fastdeploy_moe was built for PyTorch {binding.TORCH_VERSION}, "
            f"but {torch.__version__} is installed. {rebuild}"
        )
    return kernels, binding


_kernels, _binding = _load()
_try_run = _binding.try_run
_ENTRIES = {name: entry for name, (entry, _, _) in _kernels.OPS.items()}


def run(name: str, arguments: tuple[Any, ...]) -> Any:
    if not is_dynamo_compiling():
        if outputs := _try_run(_ENTRIES[name], arguments):
            return outputs
        sources = [value for value in arguments if getattr(value, "requires_grad", False)]
        if sources and torch.is_grad_enabled():
            return _Recorded.apply(name, arguments, *sources)
    return getattr(torch.ops.fastdeploy_moe, name)(*arguments)


# torch.compile traces the backward pass of a call that may never have one. So the refusal is an
# op, which raises only when it runs.
@torch.library.custom_op(f"{_NAMESPACE}::no_gradient", mutates_args=())
def _no_gradient(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    raise NotImplementedError("fastdeploy_moe is for inference only: its ops have no gradient")


_no_gradient.register_fake(lambda gradients: gradients[0].new_empty(()))


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.layouts = [
        (value.shape, value.dtype) if getattr(value, "requires_grad", False) else None
        for value in inputs
    ]


def _backward(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    refusal = _no_gradient([gradient for gradient in gradients if gradient is not None])
    return tuple(layout and refusal.to(layout[1]).expand(layout[0]) for layout in ctx.layouts)


class _Recorded(torch.autograd.Function):
    """An eager call on tensors that want gradients. The dispatcher would take ten times as long."""

    @staticmethod
    def forward(ctx: Any, name: str, arguments: tuple[Any, ...], *sources: Any) -> tuple[Any, ...]:
        return tuple(run(name, arguments))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        _no_gradient([gradient for gradient in gradients if gradient is not None])


def _register(name: str, entry: Any, infer: Callable[..., Any], declarations: list[str]) -> None:
    def real(*arguments: Any) -> Any:
        return _binding.run_dispatched(entry, arguments)

    def fake(*arguments: Any) -> list[torch.Tensor]:
        device = arguments[0].device
        for declaration, value in zip(declarations, arguments, strict=True):
            if torch.is_tensor(value) and value.device != device:
                argument = declaration.split()[1]
                raise ValueError(f"{argument} must be on {device}, but is on {value.device}")
        outputs = Inference(infer, arguments).outputs()
        return [arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in outputs]

    qualified = f"{_NAMESPACE}::{name}"
    torch.library.define(qualified, f"({', '.join(declarations)}) -> Tensor[]")
    torch.library.impl(qualified, "default", real)
    torch.library.register_fake(qualified, fake)
    torch.library.register_autograd(qualified, _backward, setup_context=_remember_inputs)


for _name, _description in _kernels.OPS.items():
    _register(_name, *_description)
