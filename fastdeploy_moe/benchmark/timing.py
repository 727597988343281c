"""Times calls on any device."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..testing import Device, TorchDevice

Input = TypeVar("Input")
Call = Callable[[], Any]

TURNS = 9
TURN_SECONDS = 0.02


def mean_seconds(call: Call, repeats: int, wait: Call = lambda: None) -> float:
    """`wait` returns once the device has done its work."""
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def median_seconds(calls: Mapping[str, Call], wait: Call = lambda: None) -> dict[str, float]:
    """The calls take turns, so that a slow spell of the machine meets them all."""
    repeats = {n: 1 + int(TURN_SECONDS / mean_seconds(call, 3, wait)) for n, call in calls.items()}
    turns = [
        {name: mean_seconds(call, repeats[name], wait) for name, call in calls.items()}
        for _ in range(TURNS)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}


def microseconds(device: Device, call: Callable[[Input], Any], inputs: Sequence[Input]) -> float:
    """The median time of one call on the inputs in turn. PyTorch replays them from a CUDA graph."""
    if device.on_gpu and isinstance(device, TorchDevice):
        from . import cuda_timing  # which imports PyTorch

        return cuda_timing.microseconds(call, inputs)
    rotation = itertools.cycle(inputs)
    return 1e6 * median_seconds({"": lambda: call(next(rotation))}, device.synchronize)[""]
