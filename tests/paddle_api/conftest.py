"""What Paddle users touch above the ops. These tests run on the CPU, and only with Paddle."""

import importlib.util

import pytest

if importlib.util.find_spec("paddle") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def on_the_cpu():
    pytest.importorskip("paddle").set_device("cpu")


@pytest.fixture(autouse=True)
def sot_runs_small_graphs():
    """By default it traces them, and then runs the Python code instead."""
    with pytest.importorskip("paddle.jit.sot.utils").min_graph_size_guard(0):
        yield
