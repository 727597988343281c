"""The ways to run a layer. Each takes its own copy of the weights, and imports what it needs."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .cpu_problems import Array, Batch, Layer

Call = Callable[[], Any]
Runner = Callable[[Batch], Call]


def to_paddle(array: Array, dtype: str | None = None) -> Any:
    import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
    import paddle

    array = np.ascontiguousarray(array, dtype)
    if array.dtype.name == "float8_e4m3fn":
        return paddle.to_tensor(array.view(np.int8)).view(paddle.float8_e4m3fn)
    return paddle.to_tensor(array.view(np.uint16) if array.dtype.name == "bfloat16" else array)


def _paddle_weights(layer: Layer) -> dict[str, Any]:
    return {
        name: to_paddle(value) if isinstance(value, np.ndarray) else value
        for name, value in layer.arguments().items()
    }


def fused(layer: Layer) -> Runner:
    from fastdeploy_moe import moe_experts

    weights = _paddle_weights(layer)

    def prepare(batch: Batch) -> Call:
        x = to_paddle(batch.x, layer.contender.dtype)
        ids, slot_weights = to_paddle(batch.ids), to_paddle(batch.weights)
        return lambda: moe_experts(x, ids, slot_weights, **weights)

    return prepare


def three_ops(layer: Layer) -> Runner:
    """Also routes, which the others are spared."""
    from fastdeploy_moe import moe_expert_dispatch, moe_expert_ffn, moe_expert_reduce

    weights = _paddle_weights(layer)

    def prepare(batch: Batch) -> Call:
        x, logits = to_paddle(batch.x, layer.contender.dtype), to_paddle(batch.logits)

        def call() -> Any:
            rows, sums, row_map, slot_weights, ids, _ = moe_expert_dispatch(
                x, logits, None, None, layer.shape.top_k
            )
            rows = moe_expert_ffn(rows, sums, **weights)
            return moe_expert_reduce(rows, slot_weights, row_map, ids, norm_topk_prob=True)

        return call

    return prepare


def _torch_weights(layer: Layer) -> list[Any]:
    """As [E,out,in], like PyTorch's own layers."""
    import torch

    dtype = getattr(torch, layer.contender.dtype)
    stacks = []
    for stack in (layer.up_gate, layer.down):
        matrices = torch.from_numpy(stack.view()).transpose(1, 2)
        stacks.append(torch.empty(matrices.shape, dtype=dtype))
        for expert, matrix in enumerate(matrices):
            stacks[-1][expert].copy_(matrix)
    return stacks


def _torch_runner(layer: Layer, run: Callable[[Any, Any, Any, Any], None]) -> Runner:
    """`run` takes the output, x, the weights and the ids."""
    import torch

    def prepare(batch: Batch) -> Call:
        x = torch.from_numpy(batch.x).to(getattr(torch, layer.contender.dtype))
        weights, ids = torch.from_numpy(batch.weights), torch.from_numpy(batch.ids)

        def call() -> Any:
            output = torch.empty_like(x)
            run(output, x, weights, ids)
            return output

        return call

    return prepare


def loop(layer: Layer) -> Runner:
    import torch
    from torch.nn.functional import linear, silu

    up_gate, down = _torch_weights(layer)

    def run(output: Any, x: Any, weights: Any, ids: Any) -> None:
        output.zero_()
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            gate, up = linear(x[tokens], up_gate[expert]).chunk(2, dim=1)
            rows = linear(silu(gate) * up, down[expert])
            output.index_add_(0, tokens, rows * weights[tokens, slots, None].to(x.dtype))

    return _torch_runner(layer, run)


def zentorch(layer: Layer) -> Runner:
    import torch

    importlib.import_module("zentorch")
    up_gate, down = _torch_weights(layer)

    def run(output: Any, x: Any, weights: Any, ids: Any) -> None:
        torch.ops.zentorch.zentorch_fused_moe(
            output, x, up_gate, down, None, None, weights, ids, False, "silu"
        )

    return _torch_runner(layer, run)


def vllm(layer: Layer) -> Runner:
    import torch

    # Only the kernels are loaded, so the package's many dependencies need not be installed.
    package = importlib.util.find_spec("vllm")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'vllm'")
    torch.ops.load_library(Path(package.origin).with_name("_C.abi3.so"))
    up_gate, down = map(torch.ops._C.convert_weight_packed, _torch_weights(layer))
    unquantised, absent, packed = 0, [None] * 10, True

    def run(output: Any, x: Any, weights: Any, ids: Any) -> None:
        torch.ops._C.fused_experts_cpu(
            output, x, up_gate, down, weights, ids, unquantised, *absent, packed
        )

    return _torch_runner(layer, run)


def as_float32(output: Any) -> Array:
    floats = output.astype("float32") if hasattr(output, "astype") else output.float()
    return np.asarray(floats.numpy())
