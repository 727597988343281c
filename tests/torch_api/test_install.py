"""Which bindings pip builds, and what happens when PyTorch has changed since."""

import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("words", "installed", "built", "fetched"),
    [
        ([".[torch]"], "torch", "torch", ""),
        ([".[torch]"], "", "torch", "torch"),
        (["/a folder/clone[test, torch]"], "paddle torch", "paddle torch", ""),
        (["fastdeploy-moe[torch] @ git+file://localhost/clone"], "torch", "torch", ""),
        ([".[cpu,torch]"], "torch", "paddle torch", "paddlepaddle"),
        ([".[cpu]", "transformers[torch]"], "torch", "paddle", "paddlepaddle"),
        ([".[cpu]"], "", "paddle", "paddlepaddle"),
        (["-r", "requirements.txt"], "torch", "paddle torch", "paddlepaddle"),
        (["--force-reinstall", "."], "paddle", "paddle", ""),
    ],
)
def test_what_an_install_builds_and_fetches(words, installed, built, fetched, monkeypatch):
    pytest.importorskip("ninja")
    monkeypatch.syspath_prepend(ROOT)
    import setup_ops

    found = {name: setup_ops.find_package(name) for name in installed.split()}
    if not all(found.values()):
        pytest.skip(f"needs {installed}")
    monkeypatch.setattr(setup_ops, "find_package", found.get)
    command = [sys.executable, "-Sc", "print(flush=True); open(0).read()", "install", *words]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as installer:
        installer.stdout.readline()
        monkeypatch.setattr("os.getppid", lambda: installer.pid)
        with mock.patch("setuptools.setup") as setup:
            names = runpy.run_path(str(ROOT / "setup.py"))
    assert [n for n in ("paddle", "torch") if names[f"FOR_{n.upper()}"]] == built.split()
    requirements = set(setup.call_args.kwargs["setup_requires"]) - {names["CUTLASS"]}
    assert [requirement.partition(">")[0] for requirement in requirements] == fetched.split()


@pytest.mark.backends("dlpack-cpu")
def test_a_binding_built_for_another_pytorch_is_refused(backend, monkeypatch):
    from fastdeploy_moe._bindings.torch import _load

    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.raises(ImportError, match=r"built for PyTorch 2\..*but 2\.99\.0.*pip install"):
        _load()
