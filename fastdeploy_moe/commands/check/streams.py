"""What both frameworks check on a GPU: a captured graph, and a stream that is not the default."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from ...ops import moe_block
from ...testing import Device
from .ops import SMALL, TOKEN_COUNTS, Check, expect_same

Tensor = Any


class Streams(NamedTuple):
    capture: Callable[[Callable[[], Tensor]], tuple[Any, Tensor]]  # gives the graph and its output
    on_new_stream: Callable[[], AbstractContextManager[Any]]


def checks(device: Device, streams: Streams) -> Iterator[Check]:
    def check(run: Callable[..., Tensor]) -> None:
        """`run` must refill the zeroed input before the op reads it."""
        for tokens in TOKEN_COUNTS:
            arguments = device.tensors(SMALL.but(tokens=tokens).arguments("moe_block"))
            call, x = partial(moe_block, **arguments), arguments["x"]
            expected, values = device.to_numpy(call()), x.clone()
            x.zero_()
            device.synchronize()
            output = run(call, partial(x.copy_, values, False))
            device.synchronize()
            expect_same(device.to_numpy(output), expected)

    def replay(call: Callable[[], Tensor], refill: Callable[[], None]) -> Tensor:
        graph, output = streams.capture(call)
        refill()
        graph.replay()
        device.synchronize()
        return output.clone()  # before the graph takes its memory with it

    def behind_other_work(call: Callable[[], Tensor], refill: Callable[[], None]) -> Tensor:
        with streams.on_new_stream():
            # An op on any other stream would overtake this, and read zeros.
            ballast = device.empty([2**26], "float32")
            for _ in range(200):
                ballast.zero_()
            refill()
            return call()

    yield "a captured CUDA graph", partial(check, replay)
    yield "a second stream", partial(check, behind_other_work)
