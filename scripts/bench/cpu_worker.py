"""Times one contender in a process of its own, since each brings its own threads and PyTorch."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from . import cpu_runners
from .cpu_problems import Batch, Contender, Layer
from .shapes import LayerShape

# Taken before Paddle is imported, which would add OMP_NUM_THREADS=1.
ENVIRONMENT = dict(os.environ)

CHECKED_TOKENS = 2
TOKENS_TO_ROTATE = 256
TURN_SECONDS = 0.1


def batch_count(tokens: int) -> int:
    return max(1, TOKENS_TO_ROTATE // tokens)


class Worker:
    """The parent's handle. The process is stopped between turns, lest its threads spin."""

    def __init__(self, python: str, contender: Contender, shape: LayerShape, skew: float) -> None:
        setup = json.dumps([dataclasses.asdict(contender), shape, skew])
        self.process = subprocess.Popen(
            [python, "-W", "ignore", "-m", __name__, setup],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=ENVIRONMENT | contender.environment,
            cwd=Path(__file__).parent.parent,
        )

    def take_turn(self, tokens: int) -> dict[str, Any]:
        """Returns the "seconds" of some calls, and the first "rows" of the first batch's output."""
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        print(tokens, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            raise SystemExit("A contender's process ended, with the error above.")
        self.process.send_signal(signal.SIGSTOP)
        return dict(json.loads(answer))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def serve(contender: Contender, shape: LayerShape, skew: float) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # some libraries log there
    layer = Layer(contender, shape)
    make_runner = getattr(cpu_runners, contender.runner)
    runners = [make_runner(layer) for _ in range(contender.copies(shape))]

    for tokens, turns in itertools.groupby(map(int, sys.stdin)):
        batches = [Batch(shape, tokens, seed, skew) for seed in range(batch_count(tokens))]
        calls = [runner(batch) for batch in batches for runner in runners]
        # Some peers pack an expert when they first meet it, which is not timed.
        outputs = [cpu_runners.as_float32(call()[:CHECKED_TOKENS]) for call in calls]
        rotation = itertools.cycle(calls)
        for _ in turns:
            next(rotation)()  # wakes the threads, and wins back memory that lay idle
            seconds: list[float] = []
            while sum(seconds) < TURN_SECONDS:
                call, start = next(rotation), time.perf_counter()
                call()
                seconds.append(time.perf_counter() - start)
            answer = {"seconds": seconds, "rows": outputs[0].tolist()}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    fields, sizes, deviation = json.loads(sys.argv[1])
    serve(Contender(**fields), LayerShape(*sizes), deviation)
