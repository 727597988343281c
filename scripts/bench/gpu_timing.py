"""Times GPU work as replays of a CUDA graph."""

import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch

Input = TypeVar("Input")

REPLAYS = 7


def microseconds(call: Callable[[Input], Any], inputs: Sequence[Input]) -> float:
    """The median time of one call, from a graph that makes the call once for each input."""
    call(inputs[0])  # compiles and loads whatever it needs
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        # Kept alive, so that each call writes to memory that the cache does not hold.
        outputs = [call(each) for each in inputs]
        graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        graph.replay()
        for mark in marks:
            graph.replay()
            mark.record()
    stream.synchronize()
    del outputs, graph
    torch.cuda.empty_cache()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in pairwise(marks))
    return float(milliseconds) * 1e3 / len(inputs)
