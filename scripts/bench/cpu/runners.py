"""The ways to run a layer. Each takes its own copy of the weights, and imports what it needs."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]


class Bits(NamedTuple):
    """A view of an array, in a form that needs neither ml_dtypes nor a certain NumPy."""

    memory: bytes
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def array(self) -> Array:
        return np.ndarray(self.shape, self.dtype, self.memory, strides=self.strides)

    def paddle(self) -> Any:
        from fastdeploy_moe.testing import PaddleDevice

        return PaddleDevice(on_gpu=False).tensor(self.array())

    def torch(self) -> Any:
        """Still a view, whose rows may overlap."""
        import torch

        memory = torch.frombuffer(bytearray(self.memory), dtype=getattr(torch, self.dtype))
        return memory.as_strided(self.shape, [step // memory.itemsize for step in self.strides])


class Batch(NamedTuple):
    x: Bits
    logits: Bits
    ids: Bits
    weights: Bits


Weights = dict[str, Any]  # the fields of an ExpertWeights, with Bits for its tensors
Call = Callable[[], Any]
Runner = Callable[[Batch], Call]


def _paddle_experts(weights: Weights) -> Any:
    from fastdeploy_moe import ExpertWeights

    fields = {name: w.paddle() if isinstance(w, Bits) else w for name, w in weights.items()}
    return ExpertWeights(**fields)


def fused(weights: Weights, **options: Any) -> Runner:
    from fastdeploy_moe import moe_experts

    experts = _paddle_experts(weights)

    def prepare(batch: Batch) -> Call:
        x, ids, slot_weights = batch.x.paddle(), batch.ids.paddle(), batch.weights.paddle()
        return lambda: moe_experts(x, ids, slot_weights, experts, **options)

    return prepare


invariant = functools.partial(fused, batch_invariant=True)


def three_ops(weights: Weights) -> Runner:
    """Also routes, which the others are spared."""
    from fastdeploy_moe import moe_expert_dispatch, moe_expert_ffn, moe_expert_reduce

    experts = _paddle_experts(weights)

    def prepare(batch: Batch) -> Call:
        x, logits = batch.x.paddle(), batch.logits.paddle()

        def call() -> Any:
            rows, sums, row_map, slot_weights, ids, _ = moe_expert_dispatch(
                x, logits, None, None, batch.ids.shape[1]
            )
            rows = moe_expert_ffn(rows, sums, experts)
            return moe_expert_reduce(rows, slot_weights, row_map, ids, norm_topk_prob=True)

        return call

    return prepare


def _torch_weights(weights: Weights) -> list[Any]:
    """As [E,out,in], like PyTorch's own layers."""
    stacks = []
    for name in ("up_gate_proj_weight", "down_proj_weight"):
        matrices = weights[name].torch() if weights["layout"] == "nk" else weights[name].torch().mT
        stacks.append(matrices.new_empty(matrices.shape))
        for expert, matrix in enumerate(matrices):
            stacks[-1][expert].copy_(matrix)
    return stacks


def _torch_runner(run: Callable[[Any, Any, Any, Any], None]) -> Runner:
    """`run` takes the output, x, the weights and the ids."""
    import torch

    def prepare(batch: Batch) -> Call:
        x, weights, ids = (b.torch().contiguous() for b in (batch.x, batch.weights, batch.ids))

        def call() -> Any:
            output = torch.empty_like(x)
            run(output, x, weights, ids)
            return output

        return call

    return prepare


def loop(stored: Weights) -> Runner:
    import torch
    from torch.nn.functional import linear, silu

    up_gate, down = _torch_weights(stored)

    def run(output: Any, x: Any, weights: Any, ids: Any) -> None:
        output.zero_()
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            gate, up = linear(x[tokens], up_gate[expert]).chunk(2, dim=1)
            rows = linear(silu(gate) * up, down[expert])
            output.index_add_(0, tokens, rows * weights[tokens, slots, None].to(x.dtype))

    return _torch_runner(run)


def zentorch(stored: Weights) -> Runner:
    import torch

    importlib.import_module("zentorch")
    up_gate, down = _torch_weights(stored)

    def run(output: Any, x: Any, weights: Any, ids: Any) -> None:
        torch.ops.zentorch.zentorch_fused_moe(
            output, x, up_gate, down, None, None, weights, ids, False, "silu"
        )

    return _torch_runner(run)


def vllm(stored: Weights) -> Runner:
    import torch

    # Only the kernels are loaded, so the package's many dependencies need not be installed.
    package = importlib.util.find_spec("vllm")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'vllm'")
    torch.ops.load_library(Path(package.origin).with_name("_C.abi3.so"))
    up_gate, down = map(torch.ops._C.convert_weight_packed, _torch_weights(stored))
    unquantised, absent, packed = 0, [None] * 10, True

    def run(output: Any, x: Any, weights: Any, ids: Any) -> None:
        torch.ops._C.fused_experts_cpu(
            output, x, up_gate, down, weights, ids, unquantised, *absent, packed
        )

    return _torch_runner(run)


@functools.cache
def _ggml_library() -> Any:
    library = ctypes.CDLL(os.environ["GGML_LAYER"])
    library.row_bytes.restype = ctypes.c_size_t
    return library


@functools.cache
def _ggml_matrices(up_gate: Bits, down: Bits, kind: bytes) -> list[Array]:
    """The gate's, the up's and the down's, from [E,N,K]."""
    library, stacks = _ggml_library(), []
    for stack in (*np.split(up_gate.array(), 2, axis=1), down.array()):
        experts, outputs, inputs = stack.shape
        stacks.append(np.empty((experts, outputs * library.row_bytes(kind, inputs)), np.uint8))
        for matrix, to in zip(stack, stacks[-1], strict=True):
            floats = np.ascontiguousarray(matrix, np.float32)
            library.quantize(kind, floats.ctypes, to.ctypes, outputs, inputs)
    return stacks


def ggml(stored: Weights) -> Runner:
    """GGML_LAYER names the built ggml_layer.cc, and GGML_TYPE the type to give the weights."""
    from fastdeploy_moe._arrays import aligned_empty

    kind, down = os.environ["GGML_TYPE"].encode(), stored["down_proj_weight"]
    experts, hidden, width = down.shape
    matrices = []
    for stack in _ggml_matrices(stored["up_gate_proj_weight"], down, kind):
        matrices.append(aligned_empty(stack.shape, stack.dtype))
        np.copyto(matrices[-1], stack)

    def prepare(batch: Batch) -> Call:
        x, weights = (np.ascontiguousarray(b.array(), np.float32) for b in (batch.x, batch.weights))
        ids, output = np.ascontiguousarray(batch.ids.array(), np.int32), np.empty_like(x)
        sizes = len(x), hidden, width, experts, ids.shape[1]
        pointers = [array.ctypes for array in (*matrices, x, ids, weights, output)]

        def call() -> Any:
            _ggml_library().run(kind, *sizes, *pointers)
            return output

        return call

    return prepare


def as_float32(output: Any) -> Array:
    if isinstance(output, np.ndarray):
        return output.copy()
    floats = output.astype("float32") if hasattr(output, "astype") else output.float()
    return np.asarray(floats.numpy())
