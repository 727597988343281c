import json
import shutil
import sys
from pathlib import Path

import paddle
import pytest
from support.layers import run_python
from support.models import save_model

import fastdeploy_moe
from fastdeploy_moe.__main__ import main


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(Path(fastdeploy_moe.__file__).parent, tmp_path / "fastdeploy_moe")


def import_error(package):
    process = run_python(
        "-c", "from fastdeploy_moe import FusedMoE", cwd=package.parent, package=package.parent
    )
    assert process.returncode == 1
    return process.stderr.splitlines()[-1]


def test_ops_built_for_another_paddle_are_not_loaded(package):
    record = package / "built_for.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"full_version": "3.99.0"}))
    (package / "libfastdeploy_moe.so").write_text("opening this would give another error")
    message = import_error(package)
    assert message.startswith("ImportError: fastdeploy_moe was built for Paddle 3.99.0")
    assert f"Paddle {paddle.version.full_version}" in message
    assert "pip install" in message


def test_a_checkout_that_is_not_built(package):
    (package / "libfastdeploy_moe.so").unlink()
    assert "has no built ops. Rebuild" in import_error(package)


def demo(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["fastdeploy_moe", "demo", *map(str, arguments)])
    return main(), capsys.readouterr()


def test_demo(monkeypatch, capsys):
    status, printed = demo(monkeypatch, capsys, "--tokens", 3)
    assert status == 0
    labels = [line.split()[0] for line in printed.out.splitlines()]
    assert labels == ["layer", "back", "error", "time", "export", "OK"]


def test_demo_on_a_checkpoint(monkeypatch, capsys, tmp_path):
    save_model(tmp_path, "deepseek_v3")
    status, printed = demo(monkeypatch, capsys, "--model", tmp_path, "--layer", 1)
    assert (status, "scoring='sigmoid'" in printed.out) == (0, True)
    status, printed = demo(monkeypatch, capsys, "--model", tmp_path)
    assert (status, "is dense" in printed.err) == (1, True)
