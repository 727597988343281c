"""The FastDeploy plug-in, against a stand-in. These tests run on the CPU, and only with Paddle."""

import importlib.util
import sys

import pytest

if importlib.util.find_spec("paddle") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def release(monkeypatch):
    """Makes a stand-in release and loads the plug-in into it. Returns what builds its layers."""
    from support import fastdeploy

    import fastdeploy_moe_plugin
    from fastdeploy_moe.integrations.fastdeploy import log

    def load(*arguments, **keywords):
        build = fastdeploy.release(*arguments, **keywords)
        fastdeploy_moe_plugin.register()
        return build

    pytest.importorskip("paddle").set_device("cpu")
    monkeypatch.setenv("FASTDEPLOY_MOE_PLUGIN", "1")
    monkeypatch.setattr(log, "_latest", {})
    fastdeploy.calls.clear()
    yield load
    for name in [name for name in sys.modules if name.startswith(fastdeploy.PACKAGE)]:
        del sys.modules[name]
