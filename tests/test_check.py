"""python -m fastdeploy_moe check."""

import sys

import pytest

import fastdeploy_moe
from fastdeploy_moe.__main__ import main
from fastdeploy_moe.activations import FORMULAS
from fastdeploy_moe.commands.check import ops
from fastdeploy_moe.formats import FORMATS


@pytest.fixture
def check(backend, monkeypatch, capsys):
    monkeypatch.setattr(ops, "TOKEN_COUNTS", (2,))
    device = "gpu" if backend.on_gpu else "cpu"
    arguments = ["check", "--framework", backend.framework_name, "--device", device]
    monkeypatch.setattr(sys, "argv", ["fastdeploy_moe", *arguments])
    return lambda: (main(), capsys.readouterr().out.splitlines())


def test_a_sound_installation_passes(check):
    status, lines = check()
    assert (status, lines[-1]) == (0, "OK"), lines
    assert {f"ok    {record}" for record in FORMATS} <= {*lines}
    assert {f"ok    activation={name!r}" for name in FORMULAS} <= {*lines}


@pytest.mark.backends("paddle-cpu")
def test_a_kernel_that_is_slightly_wrong_fails_its_own_line(check, monkeypatch):
    right = fastdeploy_moe.moe_expert_ffn

    def wrong(**arguments):
        output = right(**arguments)
        if arguments.get("activation") != "geglu":
            return output
        return (output.astype("float32") * 1.03).astype(output.dtype)

    monkeypatch.setattr(fastdeploy_moe, "moe_expert_ffn", wrong)
    status, lines = check()
    failed = [line.partition(":")[0] for line in lines if line.startswith("FAIL ")]
    assert (status, failed) == (1, ["FAIL  activation='geglu'"])
