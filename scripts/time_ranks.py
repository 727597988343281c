"""Times a steady call of a sharded layer beside its bare collectives and the unsharded layer.

    PADDLE_DISTRI_BACKEND=gloo chrt --fifo 1 python -m paddle.distributed.launch \\
        --nproc_per_node 2 --master 127.0.0.1:6170 --host 127.0.0.1 scripts/time_ranks.py

The bare collectives are those of one call, recorded and made again. They and the unsharded layer
are timed apart, and also in a row, since gloo answers more slowly after any pause. All take turns.
Figures are rank 0's, in microseconds. Without `chrt` and with few cores, gloo often stalls for
milliseconds, so there is a table for the 10th percentile beside that for the median.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

from fastdeploy_moe import FusedMoE

Call = Callable[[], Any]

COLLECTIVES = ("all_reduce", "all_gather", "scatter", "alltoall_single")
CALLS_A_TURN = 10
BATCHES = 50  # with one, its routing would decide the time, and its experts would stay in cache


def on_each_in_turn(layer: Any, xs: list[Any]) -> Call:
    return map(layer, itertools.cycle(xs)).__next__


def bare_collectives(call: Call) -> list[Call]:
    spies = mock.Mock()
    with contextlib.ExitStack() as patches:
        for name in COLLECTIVES:
            getattr(spies, name).side_effect = getattr(dist, name)
            patches.enter_context(mock.patch.object(dist, name, getattr(spies, name)))
        call()
    return [
        partial(getattr(dist, name), *given, **named) for name, given, named in spies.mock_calls
    ]


def microseconds(calls: list[list[Call]], turns: int) -> Any:
    """The ranks must make the same number of calls, so the clock cannot decide it."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for steps, taken in zip(calls, seconds, strict=True):
            for _ in range(CALLS_A_TURN):
                start = time.perf_counter()
                for step in steps:
                    step()
                taken.append(time.perf_counter() - start)
    return 1e6 * np.array(seconds)


def print_table(timings: dict[str, Any], percentile: int) -> None:
    names = "call", "collectives", "layer", "in a row", "call ÷ sum", "call ÷ in a row"
    print(f"\n| percentile {percentile} | {' | '.join(names)} |\n{'|---' * 7}|")
    for label, samples in timings.items():
        call, bare, layer, in_a_row = np.percentile(samples, percentile, axis=1)
        print(
            f"| {label} | {call:.0f} | {bare:.0f} | {layer:.0f} | {in_a_row:.0f} "
            f"| {call / (bare + layer):.2f} | {call / in_a_row:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--sizes", type=int, nargs=5, default=(1, 1024, 512, 32, 8), metavar=tuple("THIEK")
    )
    parser.add_argument("--turns", type=int, default=40)
    options = parser.parse_args()
    tokens, hidden, *sizes = options.sizes
    paddle.set_device("cpu")
    dist.init_parallel_env()
    paddle.seed(0)
    layer: Any = FusedMoE(hidden, *sizes)
    xs = paddle.randn([dist.get_world_size(), BATCHES, tokens, hidden]).astype("bfloat16")

    timings = {}
    paths = ("expert", None), ("tensor", None), ("all_to_all", tokens), ("all_to_all", None)
    with paddle.no_grad():
        for mode, most in paths:
            own = xs[dist.get_rank() if mode == "all_to_all" else 0].unbind()
            call = on_each_in_turn(layer.shard(mode=mode, max_tokens_per_rank=most), own)
            call()
            bare, whole = bare_collectives(call), on_each_in_turn(layer, own)
            label = f"{mode}, at most {most}" if most else mode
            timings[label] = microseconds([[call], bare, [whole], [whole, *bare]], options.turns)
    if dist.get_rank() == 0:
        for percentile in (10, 50):
            print_table(timings, percentile)
    dist.barrier()


if __name__ == "__main__":
    main()
