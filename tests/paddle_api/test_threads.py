"""How many threads the CPU kernels start under Paddle, which only a new process can show."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, signal
{preparation}
import paddle
from fastdeploy_moe import FusedMoE, moe_experts

paddle.set_device("cpu")
layer, x = FusedMoE(512, 256, 8, 2, dtype="float32"), paddle.randn([100, 512])
ids, weights = paddle.randint(0, 8, [100, 2]), paddle.rand([100, 2])

def call():
    return moe_experts(x, ids, weights, layer.up_gate_proj_weight, layer.down_proj_weight).numpy()

before = len(os.listdir("/proc/self/task"))
expected = call()
threads = 1 + len(os.listdir("/proc/self/task")) - before
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int((call() != expected).any()))
print(json.dumps([threads, os.wait()[1]]))
"""


def threads_after(preparation):
    """Also checks that a forked child gives the same bits, and does not hang."""
    environment = {name: value for name, value in os.environ.items() if "MP_NUM" not in name}
    command = [sys.executable, "-c", PROGRAM.format(preparation=preparation)]
    output = subprocess.check_output(command, env=environment, text=True, timeout=120)
    threads, child_status = json.loads(output.splitlines()[-1])
    assert child_status == 0
    return threads


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_paddles_own_omp_num_threads_does_not_hold_the_kernels_to_one_core():
    assert threads_after("") > 1


def test_the_users_omp_num_threads_is_honoured():
    assert threads_after("os.environ['OMP_NUM_THREADS'] = '1'") == 1


def test_cpu_affinity_is_honoured():
    assert threads_after("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1
