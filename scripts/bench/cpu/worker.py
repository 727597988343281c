"""Times one contender in a process of its own, since each brings its own threads and PyTorch.

A peer's interpreter need not have our package, so the parent draws the problems and sends them.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import ENVIRONMENT, runners

CHECKED_TOKENS = 2
TURN_SECONDS = 0.05
# One thread's CPU time leaves out its waits for a core, so other programs matter little.
clock = time.thread_time if ENVIRONMENT.get("OMP_NUM_THREADS") == "1" else time.perf_counter


class Worker:
    """The parent's handle. The process is stopped between turns, lest its threads spin."""

    def __init__(self, python: str, environment: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            [python, "-W", "ignore", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**ENVIRONMENT, **environment},
            cwd=Path(__file__).parents[2],
        )

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the process's `Timer`."""
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        try:
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
        except (BrokenPipeError, EOFError):
            raise SystemExit("A contender's process ended, with the error above.") from None
        self.process.send_signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Timer:
    def load(self, runner: str, weights: runners.Weights, copies: int) -> None:
        self.runners = [getattr(runners, runner)(weights) for _ in range(copies)]

    def prepare(self, batches: list[runners.Batch]) -> Any:
        """Returns the first rows of the first batch's output."""
        calls = [runner(batch) for batch in batches for runner in self.runners]
        # Some peers pack an expert when they first meet it, which is not timed.
        outputs = [runners.as_float32(call()[:CHECKED_TOKENS]) for call in calls]
        self.rotation = itertools.cycle(calls)
        return outputs[0].tolist()

    def take_turn(self) -> list[float]:
        """Returns the seconds of some calls."""
        next(self.rotation)()  # wakes the threads, and wins back memory that lay idle
        seconds: list[float] = []
        while sum(seconds) < TURN_SECONDS:
            call, start = next(self.rotation), clock()
            call()
            seconds.append(clock() - start)
        return seconds


def serve() -> None:
    answers, timer = os.fdopen(os.dup(sys.stdout.fileno()), "wb"), Timer()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # some libraries log there
    with contextlib.suppress(EOFError):  # the parent has ended
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(timer, method)(*arguments), answers)
            answers.flush()


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[3]))
    serve()
