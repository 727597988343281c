"""The checks that are PyTorch's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ...ops import moe_block
from ...testing import Device, TorchDevice
from . import streams
from .ops import SMALL, Check, expect_same

DEVICE = TorchDevice


def start(device: Device) -> Iterator[tuple[str, str]]:
    yield "PyTorch", f"{torch.__version__}, CUDA {torch.version.cuda}"
    yield "device", torch.cuda.get_device_name() if device.on_gpu else "CPU"
    yield "threads", str(torch.get_num_threads())


def checks(device: Device) -> Iterator[Check]:
    yield "torch.export", partial(_check_export, device)
    if device.on_gpu:
        yield from streams.checks(device, streams.Streams(_capture, _on_new_stream))


def _check_export(device: Device) -> None:
    arguments = device.tensors(SMALL.but(tokens=20).arguments("moe_block"))
    x = arguments.pop("x")

    class Block(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            return moe_block(x, **arguments)

    free = {0: torch.export.Dim("tokens")}
    graph = torch.export.export(Block(), (x[:3].clone(),), dynamic_shapes=[free]).module()
    expect_same(device.to_numpy(graph(x)), device.to_numpy(Block()(x)))


def _capture(call: Callable[[], Any]) -> tuple[Any, Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


def _on_new_stream() -> Any:
    return torch.cuda.stream(torch.cuda.Stream())
