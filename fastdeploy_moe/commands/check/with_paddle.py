"""The checks that are Paddle's own: the layer, in each way that it can be deployed."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ..._bindings import library
from ...layer import FusedMoE
from ...reference.layer import layer_output
from ...testing import Device, PaddleDevice, assert_rows_close
from . import streams
from .ops import SMALL, TOKEN_COUNTS, Check

DEVICE = PaddleDevice

Runner = Callable[[Any], Any]


def start(device: Device) -> Iterator[tuple[str, str]]:
    paddle.set_device("gpu:0" if device.on_gpu else "cpu")
    yield "Paddle", f"{paddle.__version__}, CUDA {paddle.version.cuda()}".replace("False", "None")
    yield "device", paddle.device.cuda.get_device_name() if device.on_gpu else "CPU"
    yield "threads", str(library.functions().fastdeploy_moe_threads())


def checks(device: Device) -> Iterator[Check]:
    ways: dict[str, Callable[[FusedMoE, str], Runner]] = {
        "FusedMoE": lambda layer, _: layer,
        "FusedMoE in a new thread": lambda layer, _: partial(_in_new_thread, layer),
        "to_static": lambda layer, _: paddle.jit.to_static(layer, full_graph=True),
        "jit.save and jit.load": lambda layer, path: paddle.jit.load(_export(layer, path)),
        "a predictor": partial(_predictor, device),
    }
    for label, prepare in ways.items():
        yield label, partial(_check_layer, device, prepare)
    if device.on_gpu:
        yield from streams.checks(device, streams.Streams(_capture, _on_new_stream))


def _check_layer(device: Device, prepare: Callable[[FusedMoE, str], Runner]) -> None:
    paddle.seed(0)
    layer = FusedMoE(SMALL.hidden, SMALL.width, 8, 2, shared_intermediate_size=SMALL.shared_width)
    parameters = {name: device.to_numpy(value) for name, value in layer.named_parameters()}
    with tempfile.TemporaryDirectory() as folder, paddle.no_grad():
        run = prepare(layer, str(Path(folder, "moe")))
        for tokens in TOKEN_COUNTS[:2]:  # few, so that no near tie can route otherwise
            x = np.random.default_rng(0).standard_normal((tokens, SMALL.hidden)).astype("bfloat16")
            output = device.to_numpy(run(device.tensor(x)))
            assert_rows_close(output, layer_output(layer.config, parameters, x))


def _in_new_thread(layer: FusedMoE, x: Any) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(layer, x).result()


def _export(layer: FusedMoE, path: str) -> str:
    spec = paddle.static.InputSpec([None, layer.hidden_size], "bfloat16", "x")
    paddle.jit.save(layer, path, input_spec=[spec])
    return path


def _predictor(device: Device, layer: FusedMoE, path: str) -> Runner:
    config = paddle.inference.Config(f"{_export(layer, path)}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    if device.on_gpu:
        config.enable_use_gpu(100, 0)
    predictor = paddle.inference.create_predictor(config)
    return lambda x: predictor.run([x])[0]


def _capture(call: Callable[[], Any]) -> tuple[Any, Any]:
    from paddle.device.cuda.graphs import CUDAGraph

    graph = CUDAGraph()
    graph.capture_begin()
    try:
        return graph, call()
    finally:
        graph.capture_end()


def _on_new_stream() -> Any:
    return paddle.device.stream_guard(_second_stream())


@cache  # Paddle's allocator goes on using a stream after its last tensor is gone.
def _second_stream() -> Any:
    return paddle.device.Stream()
