"""Times calls by the host's clock."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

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
