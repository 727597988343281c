"""Takes one layer through everything that a deployment does with it, and reports each step."""

from __future__ import annotations

import tempfile
import timeit
from pathlib import Path

import numpy as np
import paddle

from .._bindings import Tensor
from .._bindings.library import kernel_path
from ..formats import BLOCK_FP8
from ..layer import FusedMoE
from ..layer.weights import to_array, to_tensor
from ..reference import row_errors
from ..reference.layer import layer_output


def _exported_output(layer: FusedMoE, x: Tensor) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "moe"))
        spec = paddle.static.InputSpec([None, None, layer.hidden_size], x.dtype, "x")
        paddle.jit.save(layer, path, input_spec=[spec])
        return paddle.jit.load(path)(x)


def _seconds_a_call(layer: FusedMoE, x: Tensor) -> float:
    def call_and_wait() -> None:
        layer(x)
        if x.place.is_gpu_place():
            paddle.device.synchronize()

    return float(np.median(timeit.repeat(call_and_wait, number=1, repeat=21)))


def run_demo(model: str | None, index: int, tokens: int, dtype: str) -> bool:
    """Returns whether every check passed."""
    paddle.seed(0)
    if model is None:
        layer = FusedMoE(1024, 512, num_experts=32, top_k=8, dtype=dtype)
    else:
        layer = FusedMoE.from_pretrained(model, index, dtype=dtype)
    inputs = np.random.default_rng(0).standard_normal((1, tokens, layer.hidden_size)).astype(dtype)
    x = to_tensor(inputs)
    device, path = paddle.get_device(), kernel_path(x.place)
    print(f"layer     {layer}")
    print(f"back end  Paddle {paddle.__version__} on {device}, {path} kernels, {dtype}")

    with paddle.no_grad():
        output = to_array(layer(x))
        parameters = {name: to_array(weight) for name, weight in layer.named_parameters()}
        expected = layer_output(layer.config, parameters, inputs, layer.quant_method)
        error = row_errors(output, expected).max()
        limit = (
            0.05 if layer.quant_method == BLOCK_FP8.quant_method else 0.01
        )  # a GPU may round activations to FP8
        print(f"error     {error:.3%} in the worst of {tokens} tokens (limit {limit:.0%})")
        print(f"time      {_seconds_a_call(layer, x) * 1e3:.3f} ms a call")
        same = np.array_equal(to_array(_exported_output(layer, x)), output)
        print(f"export    saved and reloaded: {'the same' if same else 'DIFFERENT'} output")
    passed = bool(same and error <= limit)
    print("OK" if passed else "FAILED")
    return passed
