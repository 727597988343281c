"""Tries this installation on its own device, and prints a line for each check."""

from __future__ import annotations

import argparse
import importlib
import platform
from importlib.machinery import PathFinder
from importlib.util import find_spec

import fastdeploy_moe

from ..._bindings.library import library_path

SUMMARY = "check each op, format and way of running against the reference, on this device"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--framework", choices=("paddle", "torch"), help="default: each that has its binding built"
    )
    parser.add_argument("--device", choices=("cpu", "gpu"), help="default: a GPU if there is one")


def run_check(options: argparse.Namespace) -> bool:
    """Returns whether every check passed."""
    print(f"fastdeploy_moe {fastdeploy_moe.__version__}, Python {platform.python_version()}")
    frameworks = [options.framework] if options.framework else _built_frameworks()
    if not frameworks:
        raise ImportError("no binding is built for a framework that is installed here")
    failures = sum(_check_framework(name, options.device) for name in frameworks)
    print(f"\nFAILED: {failures} of the checks" if failures else "\nOK")
    return not failures


def _built_frameworks() -> list[str]:
    built = {"paddle": library_path().exists(), "torch": find_spec("fastdeploy_moe._torch_ops")}
    return [name for name in built if built[name] and PathFinder.find_spec(name)]


def _check_framework(name: str, wanted: str | None) -> int:
    """Returns how many checks failed."""
    from . import ops  # here, so that the other commands do not import the reference

    print()
    try:
        framework = importlib.import_module(f".with_{name}", __name__)
        device = framework.DEVICE(on_gpu=False)
        device.on_gpu = wanted != "cpu" and device.has_gpu()
        if wanted == "gpu" and not device.on_gpu:
            raise RuntimeError("it sees no GPU")
        for label, text in (*framework.start(device), *ops.kernel_choices(device)):
            print(f"{label:<10}{text}")
    except Exception as error:
        print(f"FAIL  {name}: {_summary(error)}")
        return 1

    failures = 0
    for label, check in (*ops.checks(device), *framework.checks(device)):
        try:
            check()
            print(f"ok    {label}", flush=True)
        except Exception as error:  # One failure must not hide the others.
            print(f"FAIL  {label}: {_summary(error)}", flush=True)
            failures += 1
    return failures


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
