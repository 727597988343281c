"""Model ids, through the real client and a local server that speaks the Hub's download protocol."""

import hashlib
import http.server
import json
import logging
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from support.checkpoints import ModelBlock
from support.checks import assert_rows_close
from support.layers import array, tokens
from support.models import save_model

from fastdeploy_moe import FusedMoE
from fastdeploy_moe.checkpoints.hub import hub_model

MODEL, COMMIT, INDEX = "someone/model", "c0ffee00" * 5, "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder, requests = tmp_path / "served", []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            model, _, rest = self.path[1:].partition("/resolve/")
            revision, _, file = rest.partition("/")
            requests.append((self.command, revision, file))
            found = model == MODEL and (folder / file).is_file()
            content = (folder / file).read_bytes() if found else b""
            self.send_response(200 if found else 404)
            if not found:
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if model == MODEL else "RepoNotFound"
                )
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    hub_model.cache_clear()
    yield SimpleNamespace(folder=folder, requests=requests)
    hub_model.cache_clear()
    server.shutdown()
    server.server_close()


def assert_loads_like(model, **options):
    layer, x = FusedMoE.from_pretrained(MODEL, 1, **options), tokens(1, 5, 64)
    assert_rows_close(array(layer(x)), ModelBlock(model)(array(x)), 0.02)


def test_only_the_layers_files_are_downloaded_and_from_one_commit(hub):
    assert_loads_like(save_model(hub.folder, "mixtral", max_shard_size="150KB"), revision="v2")
    files = json.loads((hub.folder / INDEX).read_text())["weight_map"]
    needed = {file for name, file in files.items() if "layers.1.block_sparse_moe" in name}
    assert needed < set(files.values())
    downloaded = {file for method, _, file in hub.requests if method == "GET" and file}
    assert downloaded == {"config.json", INDEX, *needed}
    assert {
        (revision, file) for _, revision, file in hub.requests if revision not in (COMMIT, "")
    } == {("v2", "config.json")}


@pytest.mark.parametrize("max_shard_size", ["1GB", "150KB"])
def test_a_cached_model_costs_one_quiet_request(hub, max_shard_size, caplog, monkeypatch):
    model = save_model(hub.folder, "mixtral", max_shard_size=max_shard_size)
    for layer in (0, 1):
        FusedMoE.from_pretrained(MODEL, layer)
    hub_model.cache_clear()  # as in a new process
    hub.requests.clear()
    caplog.clear()
    with caplog.at_level(logging.INFO):
        FusedMoE.from_pretrained(MODEL, 0)
        assert_loads_like(model)
    assert hub.requests == [("HEAD", "main", "config.json")]
    assert not caplog.records

    hub_model.cache_clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads_like(model)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("source", ["modles/granite", "granite", "./a/b/c"])
def test_a_mistyped_folder(hub, source, offline, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(FileNotFoundError, match=f"^{source} is not a folder in {tmp_path}"):
        FusedMoE.from_pretrained(source, 1)
