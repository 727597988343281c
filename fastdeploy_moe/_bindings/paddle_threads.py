"""Tells the CPU kernels of the thread counts that only Python can see."""

from __future__ import annotations

import os
from pathlib import Path

from . import library
from .paddle_private import watch_set_num_threads


def follow_paddle() -> None:
    functions = library.functions()
    functions.fastdeploy_moe_adopt_threads(_ranks_with_no_thread_count())
    watch_set_num_threads(functions.fastdeploy_moe_set_threads)


def _ranks_with_no_thread_count() -> int:
    """How many ranks `paddle.distributed.launch` started here, or 0 if it was given a count.

    Each rank inherits OMP_NUM_THREADS=1 from the launcher's own import of Paddle. Whether the user
    set it shows only in the environment that the launcher was started with.
    """
    if "PADDLE_LOCAL_SIZE" not in os.environ:
        return 0
    process = Path("/proc", str(os.getppid()))
    try:
        while b"\0PADDLE_LOCAL_SIZE=" in (variables := b"\0" + (process / "environ").read_bytes()):
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            process = process.with_name(parent.decode())
    except OSError:  # Something else started the ranks, so the count is the user's.
        return 0
    return 0 if b"\0OMP_NUM_THREADS=" in variables else int(os.environ["PADDLE_LOCAL_SIZE"])
