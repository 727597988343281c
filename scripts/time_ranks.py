"""Times a steady call of a sharded layer beside its bare collectives and the unsharded layer.

    PADDLE_DISTRI_BACKEND=gloo python -m paddle.distributed.launch \\
        --nproc_per_node 2 --master 127.0.0.1:6170 --host 127.0.0.1 scripts/time_ranks.py

The bare collectives are those of one call, recorded and made again with nothing in between. The
three take turns, and each figure is rank 0's median call in microseconds.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import paddle
import paddle.distributed as dist

from fastdeploy_moe import FusedMoE

Call = Callable[[], Any]

COLLECTIVES = ("all_reduce", "all_gather", "scatter", "alltoall_single")
CALLS_A_TURN = 10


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


def median_microseconds(calls: list[list[Call]], turns: int) -> list[float]:
    """The ranks must make the same number of calls, so the clock cannot decide it."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for steps, taken in zip(calls, seconds, strict=True):
            for _ in range(CALLS_A_TURN):
                start = time.perf_counter()
                for step in steps:
                    step()
                taken.append(time.perf_counter() - start)
    return [1e6 * statistics.median(taken) for taken in seconds]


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
    x = paddle.randn([tokens, hidden]).astype("bfloat16")

    table = [["mode", "call", "collectives", "unsharded layer", "call ÷ their sum"], ["---"] * 5]
    paths = ("expert", None), ("tensor", None), ("all_to_all", tokens), ("all_to_all", None)
    with paddle.no_grad():
        for mode, most in paths:
            call = partial(layer.shard(mode=mode, max_tokens_per_rank=most), x)
            call()
            calls: list[list[Call]] = [[call], bare_collectives(call), [partial(layer, x)]]
            times = median_microseconds(calls, options.turns)
            label = f"{mode}, at most {most}" if most else mode
            table.append([label, *(f"{t:.0f}" for t in times), f"{times[0] / sum(times[1:]):.2f}"])
    if dist.get_rank() == 0:
        print("\n".join(f"| {' | '.join(row)} |" for row in table))
    dist.barrier()


if __name__ == "__main__":
    main()
