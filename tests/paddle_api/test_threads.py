"""How many threads the CPU kernels start under Paddle, which only a new process can show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastdeploy_moe

PROGRAM = """
import json, os, signal
{preparation}
import paddle
from fastdeploy_moe import FusedMoE

paddle.set_device("cpu")
layer, x = FusedMoE(512, 256, 8, 2, dtype="float32"), paddle.randn([100, 512])
counts = []  # how many threads had worked, after each count()

def count(function):
    before = len(os.listdir("/proc/self/task"))
    function(x)
    counts.append((counts or [1])[-1] + len(os.listdir("/proc/self/task")) - before)

def predictor(threads):
    paddle.jit.save(layer, "moe", input_spec=[paddle.static.InputSpec([None, 512])])
    config = paddle.inference.Config("moe.json", "moe.pdiparams")
    config.set_cpu_math_library_num_threads(threads)
    run = paddle.inference.create_predictor(config).run
    run([x[:0]])  # so that Paddle has started the threads that it keeps for itself
    return lambda x: run([x])

{steps}
expected = layer(x).numpy()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int((layer(x).numpy() != expected).any()))
json.dump([counts, os.wait()[1]], open("result.json", "w"))
"""
LAUNCH = ("-m", "paddle.distributed.launch", "--nproc_per_node", "1", "--host", "127.0.0.1")

needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


@pytest.fixture
def threads(tmp_path):
    def run(preparation="", steps="count(layer)", launcher=(), **variables):
        """Also checks that a forked child gives the same bits, and does not hang."""
        environment = {name: value for name, value in os.environ.items() if "MP_NUM" not in name}
        environment |= {"PYTHONPATH": str(Path(fastdeploy_moe.__file__).parents[1]), **variables}
        (tmp_path / "program.py").write_text(PROGRAM.format(preparation=preparation, steps=steps))
        command = [sys.executable, *launcher, "program.py"]
        subprocess.run(command, cwd=tmp_path, env=environment, timeout=120, check=True)
        counts, child_status = json.loads((tmp_path / "result.json").read_bytes())
        assert child_status == 0
        return counts

    return run


@needs_two_cpus
def test_a_predictors_count_holds_for_it_alone(threads):
    """Neither it nor Paddle's own OMP_NUM_THREADS=1 holds a later eager call to one core."""
    in_predictor, eager = threads(steps="count(predictor(1)); count(layer)")
    assert in_predictor == 1 and eager > 1


def test_set_num_threads_is_honoured_before_and_after_our_import(threads):
    set_to = "paddle.base.core.set_num_threads({})".format
    steps = f"count(layer); {set_to(2)}; {set_to(1)}; count(layer); {set_to(3)}; count(layer)"
    assert threads(f"import paddle; {set_to(1)}", steps) == [1, 1, 3]


def test_the_users_omp_num_threads_is_honoured(threads):
    assert threads("os.environ['OMP_NUM_THREADS'] = '1'") == [1]


def test_cpu_affinity_is_honoured(threads):
    assert threads("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == [1]


@needs_two_cpus
def test_a_launched_rank_takes_its_part_of_the_cores_unless_it_is_told_a_count(threads):
    assert threads(launcher=LAUNCH, CUDA_VISIBLE_DEVICES="")[0] > 1
    assert threads(launcher=LAUNCH, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1") == [1]
