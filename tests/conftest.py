"""Runs every test that takes `backend` or `matrix_backend` on each back end."""

import os

# The reference multiplies small matrices. BLAS threads would only spin beside the kernels' own.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest

pytest.register_assert_rewrite("support")

from support import backends  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(backends.BACKENDS),
        help="test only this back end, and fail if it is missing (may be repeated)",
    )
    parser.addoption("--large", action="store_true", help="also run the multi-gigabyte tests")
    parser.addoption("--cases", type=int, default=500, help="random cases for each back end")
    parser.addoption("--first-case", type=int, default=0, help="the seed of the first random case")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: needs gigabytes of memory; runs with --large")
    config.addinivalue_line("markers", "cpu_only: a test of the Paddle API that no GPU repeats")
    config.addinivalue_line("markers", "backends(*names): applies to these back ends only")


def pytest_generate_tests(metafunc):
    if not {"backend", "matrix_backend"} & set(metafunc.fixturenames):
        return
    selected = metafunc.config.getoption("backend")
    names = selected or list(backends.BACKENDS)
    if only := metafunc.definition.get_closest_marker("backends"):
        names = [name for name in names if name in only.args]
    # A missing back end gets one line in the summary rather than thousands of skips.
    names = [name for name in names if selected or not backends.BACKENDS[name].missing] or names[:1]
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", names, indirect=True)
    if "matrix_backend" in metafunc.fixturenames:
        pairs = [(name, path) for name in names for path in backends.BACKENDS[name].paths]
        metafunc.parametrize("matrix_backend", pairs, indirect=True, ids="-".join)


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not item.config.getoption("large"):
        pytest.skip("needs gigabytes of memory: pass --large")


def pytest_terminal_summary(terminalreporter, config):
    for name, backend in backends.BACKENDS.items():
        if not config.getoption("backend") and backend.missing:
            terminalreporter.write_line(f"SKIPPED the {name} back end: {backend.missing}")


def load(name, config):
    backend = backends.BACKENDS[name]
    if backend.missing:
        give_up = pytest.fail if config.getoption("backend") else pytest.skip
        give_up(f"no {name} back end: {backend.missing}")
    return backend


@pytest.fixture
def backend(request):
    """A framework and a device, with the kernel path that a user would get."""
    return load(request.param, request.config)


@pytest.fixture
def matrix_backend(request, monkeypatch):
    """A back end forced onto each of its kernel paths in turn."""
    name, path = request.param
    backend = load(name, request.config)
    if path not in backend.available_paths:
        pytest.skip(f"this processor has no {path} path")
    monkeypatch.setenv(backend.path_variable, path)
    return backend
