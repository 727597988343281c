"""Times GPU work through PyTorch, as replays of a CUDA graph."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import torch

Input = TypeVar("Input")

REPLAYS = 7
REST_PER_BUSY_SECOND = 3
LONGEST_REST = 0.4
LONG_ENOUGH_MILLISECONDS = 3


@cache
def _stream_and_pool_owner() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """All timings share one pool: the driver clears freed memory while the next one runs."""
    stream, owner = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(owner, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, owner


def _enough_calls(call: Callable[[Input], Any], first: Input) -> int:
    call(first)  # compiles and loads whatever it needs
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call(first)
    end.record()
    end.synchronize()
    return max(2, math.ceil(LONG_ENOUGH_MILLISECONDS / start.elapsed_time(end)))


def microseconds(call: Callable[[Input], Any], inputs: Sequence[Input]) -> float:
    """The median time of one call, from a graph that calls it on several of the inputs in turn."""
    inputs = inputs[: _enough_calls(call, inputs[0])]
    graph = torch.cuda.CUDAGraph()
    stream, owner = _stream_and_pool_owner()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin(owner.pool())
        # Kept alive, so that each call writes to memory that the cache does not hold.
        outputs = [call(each) for each in inputs]
        graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        graph.replay()
        for mark in marks:
            graph.replay()
            mark.record()
    stream.synchronize()
    del outputs
    # Long runs throttle the card. A rest keeps one timing from slowing the next.
    busy = marks[0].elapsed_time(marks[-1]) / 1e3
    time.sleep(min(LONGEST_REST, REST_PER_BUSY_SECOND * busy))
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in pairwise(marks))
    return float(milliseconds) * 1e3 / len(inputs)
