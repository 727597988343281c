import importlib.util

import pytest

# Without them these files cannot be imported. The summary says that the back end was skipped.
if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def device(backend):
    return "cuda" if backend.on_gpu else "cpu"
