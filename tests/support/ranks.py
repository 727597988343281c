"""Starts real ranks, which talk over gloo on the loopback interface."""

import contextlib
import os
import socket
import subprocess
import sys
import time

DEADLINE_SECONDS = 240


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_ranks(count, arguments, folder):
    """Runs Python with the arguments once for each rank. Returns their exit codes and output."""
    master = f"127.0.0.1:{free_port()}"
    environment = os.environ | {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_MASTER": master,
        "PADDLE_CURRENT_ENDPOINT": master,
        "PADDLE_TRAINER_ENDPOINTS": ",".join([master] * count),
        "PADDLE_TRAINERS_NUM": str(count),
        "OMP_NUM_THREADS": "1",
    }
    for name in ("MASTER_ADDR", "MASTER_PORT", "PYTEST_ADDOPTS"):
        environment.pop(name, None)
    logs = [folder / f"rank{rank}.log" for rank in range(count)]
    deadline = time.monotonic() + DEADLINE_SECONDS
    with contextlib.ExitStack() as cleanup:
        processes = []
        for rank, log in enumerate(logs):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=environment | {"PADDLE_TRAINER_ID": str(rank)},
                stdout=cleanup.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
        codes = [process.poll() for process in processes]
    return codes, [log.read_text() for log in logs]
