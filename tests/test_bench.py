"""The benchmarks' workloads, and the command that times them. No test here judges a time."""

import re
import sys

import numpy as np
import pytest
from support.problems import KERNEL_FORMATS, Problem

from fastdeploy_moe import __main__ as command_line
from fastdeploy_moe.benchmark import limits, timing, workload
from fastdeploy_moe.benchmark.workload import Batch, Rates, Workload


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(workload, "WEIGHT_BYTES_TO_ROTATE", 1 << 20)
    monkeypatch.setattr(limits, "_STREAM", Problem(1, 256, 128))
    monkeypatch.setattr(timing, "TURNS", 1)


@pytest.mark.parametrize(
    "options",
    [
        *({"quant_method": method, "group_size": group} for method, group in KERNEL_FORMATS),
        {"layout": "nk", "activation": "swigluoai", "skew": 1},
        {"activation": "relu2"},
    ],
    ids=str,
)
def test_the_check_passes_a_right_block_and_no_other(backend, options):
    """This width is cut into slabs for the reference, and the shared expert's is not."""
    load = Workload(backend, Problem(0, 128, 1024, shared_width=192, **options))
    batch = load.batches(7)[1]
    load.check("ours", Batch.block, batch)

    def last_row_off(batch):
        output = backend.to_numpy(batch.block()).copy()
        output[-1] *= output.dtype.type(1.125)
        return backend.tensor(output)

    with pytest.raises(AssertionError, match="theirs is wrong at T = 7"):
        load.check("theirs", last_row_off, batch)


def test_the_floor_counts_the_experts_that_are_hit_or_the_arithmetic(backend):
    load = Workload(backend, Problem(0, 64, 32, experts=8, top_k=2, shared_width=16))
    batches, weights = load.batches(1), 3 * 64 * (2 * 32 + 16)
    assert load.floor(batches, Rates(1, np.inf)) == 2 * weights + 2 * 2 * 64
    assert load.floor(batches, Rates(np.inf, 1), with_router=True) == 2 * (weights + 64 * 8)


@pytest.fixture
def bench(backend, monkeypatch, capsys):
    def run(*arguments):
        framework = ["--framework", backend.framework_name]
        monkeypatch.setattr(sys, "argv", ["fastdeploy_moe", "bench", *framework, *arguments])
        return command_line.main(), "".join(capsys.readouterr())

    return run


def test_a_shape(bench):
    arguments = ["--shape", "128,64,8,2", "--tokens", "1,5", "--quant-method", "weight_only_int4"]
    status, text = bench(*arguments)
    assert status == 0, text
    assert re.search(r"H = 128, I = 64, E = 8, k = 2, .*int4.*group_size=32", text)
    rows = re.findall(r"^\| (\d+) \| [\d.]+ \| [\d.]+ \| [\d.]+ \| \w.* \|$", text, re.MULTILINE)
    assert rows == ["1", "5"]


@pytest.mark.backends("paddle-cpu")
def test_a_model(bench, tmp_path):
    pytest.importorskip("transformers")
    from support.tiny_models import tiny_model

    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    config = model.config
    status, text = bench(
        "--model", str(tmp_path), "--layer", str(config.num_hidden_layers - 1), "--tokens", "3"
    )
    assert status == 0, text
    assert f"H = {config.hidden_size}, I = {config.moe_intermediate_size}" in text
    assert f"shared width {config.n_shared_experts * config.moe_intermediate_size}" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "64,64,8"], "four numbers H,I,E,k, but has 3"),
        (["--shape", "64,64,2,8"], "top_k.*2.*8"),
        (["--shape", "64,64,5000,8"], "at most 4096"),
        (["--shape", "64,40,8,2", "--quant-method", "weight_only_int8"], "multiple of 64.*40"),
        (["--shape", "64,64,8,2", "--group-size", "64"], "group_size.*'none'"),
    ],
)
def test_mistakes(bench, arguments, message):
    status, text = bench(*arguments)
    assert status == 1 and re.search(message, text), text
