"""What Paddle users touch above the ops. These tests run only with Paddle."""

import importlib.util

import pytest
from support.backends import BACKENDS

if importlib.util.find_spec("paddle") is None:
    collect_ignore_glob = ["test_*.py"]

# These run on a GPU too, wherever Paddle has one, but for their tests marked `cpu_only`.
ON_EACH_DEVICE = ("binding", "export", "incubate", "layer", "quantized_layer")


def pytest_generate_tests(metafunc):
    listed = metafunc.definition.path.stem.removeprefix("test_") in ON_EACH_DEVICE
    portable = listed and not metafunc.definition.get_closest_marker("cpu_only")
    if portable and not BACKENDS["paddle-gpu"].missing:
        metafunc.parametrize("paddle_device", ["cpu", "gpu"], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except TypeError as error:
        if "on a GPU, but is float32" in str(error):
            pytest.skip("a GPU multiplies no float32 matrices")
        raise


@pytest.fixture(autouse=True)
def paddle_device(request, monkeypatch):
    from support.layers import PADDLE

    device = getattr(request, "param", "cpu")
    monkeypatch.setattr(PADDLE, "on_gpu", device == "gpu")
    PADDLE.framework.set_device(device)
    return device


@pytest.fixture(autouse=True)
def sot_runs_small_graphs():
    """By default it traces them, and then runs the Python code instead."""
    with pytest.importorskip("paddle.jit.sot.utils").min_graph_size_guard(0):
        yield
