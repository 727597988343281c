"""What Paddle users touch above the ops. These tests run on the CPU, and only with Paddle."""

import gc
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


@pytest.fixture
def drops_gradient_graphs():
    """For a test that traces with gradients on. Paddle leaves garbage that points into the freed
    backward program, and until that is collected a later trace can crash on it."""
    yield
    gc.collect()
