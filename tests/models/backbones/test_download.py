"""Downloads, against a hub on the loopback interface."""

import hashlib
import json
import logging
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

import kerasrecipes
from kerasrecipes.errors import InputError
from kerasrecipes.models.backbones.builder import build_backbone
from kerasrecipes.models.backbones.catalog import get_hub_record, look_up_backbone
from kerasrecipes.recipe.schema import Model

COMMIT, OTHER_COMMIT = "1" * 40, "2" * 40
# The status and error code of Hugging Face's error response, by repository name.
ERROR_RESPONSES = {"gated": (401, "GatedRepo"), "tniy": (401, "RepoNotFound"), "tiny": (404, "EntryNotFound")}


@pytest.fixture
def hub(tiny_dinov2, tmp_path, monkeypatch):
    """Serves the tiny DINOv2 as someone/tiny to a client with an empty cache."""
    requests, agents = [], set()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            agents.add(self.headers["User-Agent"])
            path = tiny_dinov2 / self.path.rpartition("/")[2]
            exists = self.path.startswith("/someone/tiny/") and path.is_file()
            self.content = path.read_bytes() if exists else b""
            status, code = (200, None) if exists else ERROR_RESPONSES.get(self.path.split("/")[2], (403, None))
            self.send_response(status)
            if code:
                self.send_header("X-Error-Code", code)
            self.send_header(
                "X-Repo-Commit", OTHER_COMMIT if self.path.split("/")[4] in ("v2", OTHER_COMMIT) else COMMIT
            )
            self.send_header("ETag", hashlib.sha256(self.content).hexdigest())
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield SimpleNamespace(requests=requests, agents=agents, cache=tmp_path / "hub")
        server.shutdown()


def test_files_come_from_one_commit_and_are_requested_once(hub):
    build_backbone(Model(backbone="hf://someone/tiny"), (8, 8))
    assert f"/someone/tiny/resolve/{COMMIT}/model.safetensors" in hub.requests
    hub.requests.clear()
    build_backbone(Model(backbone="hf://someone/tiny"), (8, 8))
    assert hub.requests == []


def test_a_forbidden_download_reports_the_cause_and_the_manual_steps(hub):
    with pytest.raises(InputError, match=r"(?s)403.*huggingface\.co/timm/vgg19\.tv_in1k.*model\.weights"):
        build_backbone(Model(backbone="vgg19"), (32, 32))


def test_offline_mode_is_named_as_the_cause(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"could not download model\.safetensors.*offline mode"):
        build_backbone(Model(backbone="resnet18"), (32, 32))


def test_deleting_a_damaged_download_as_advised_repairs_it(hub):
    model = Model(backbone="hf://someone/tiny")
    build_backbone(model, (8, 8))
    (link,) = hub.cache.rglob("model.safetensors")
    stored = link.resolve()
    stored.unlink()
    stored.write_bytes(b"damaged")
    with pytest.raises(InputError) as exception_info:
        build_backbone(model, (8, 8))
    assert f"delete {stored}" in str(exception_info.value)
    stored.unlink()
    assert len(build_backbone(model, (8, 8)).units) == 2


@pytest.mark.parametrize(
    ("name", "missing", "message"),
    [
        ("gated", None, r"someone/gated is gated\.\nAccept its terms"),
        ("tniy", None, r"no public repository someone/tniy\.\nCheck the spelling"),
        ("tiny", "model.safetensors", r"someone/tiny has no model\.safetensors\. Pickled"),
        ("tiny", "preprocessor_config.json", r"someone/tiny has no preprocessor_config\.json"),
    ],
)
def test_an_error_response_is_reported_on_every_attempt(hub, tiny_dinov2, name, missing, message):
    if missing:
        (tiny_dinov2 / missing).unlink()
    for _ in range(2):  # the client caches that a file is missing
        with pytest.raises(InputError, match=message):
            build_backbone(Model(backbone=f"hf://someone/{name}"), (8, 8))


def test_a_download_sends_no_telemetry_and_restores_the_client_settings(hub, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    # With telemetry, the client reports PyTorch's version.
    monkeypatch.setattr("huggingface_hub.utils._headers.is_torch_available", lambda: True)
    caplog.set_level(logging.INFO, "huggingface_hub")
    look_up_backbone(Model(backbone="hf://someone/tiny"))
    assert all(path.startswith("/someone/tiny/resolve/") for path in hub.requests)
    assert hub.agents
    assert not any("torch" in agent for agent in hub.agents)
    assert (constants.HF_HUB_DISABLE_TELEMETRY, logging.getLogger("huggingface_hub").level) == (False, logging.INFO)


def test_continuing_uses_what_the_run_recorded(hub, tiny_dinov2, tmp_path):
    model = Model(backbone="hf://someone/tiny")
    first, entry = look_up_backbone(model), get_hub_record(model)
    assert (entry["repository"], entry["revision"]) == ("someone/tiny", COMMIT)
    with tarfile.open(Path(__file__).parents[2] / "stored/format1.tar.xz") as archive:
        member = min(name for name in archive.getnames() if name.endswith("result.json"))
        record = json.load(archive.extractfile(member))
    (tmp_path / "result.json").write_text(json.dumps(record | {"backbone": entry}))
    shutil.rmtree(hub.cache)
    (tiny_dinov2 / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0] * 3, "image_std": [1] * 3}))
    hub.requests.clear()
    continued = Model(backbone="hf://someone/tiny", weights=tmp_path)
    assert (look_up_backbone(continued), get_hub_record(continued)) == (first, entry)
    assert len(build_backbone(continued, (8, 8)).units) == 2
    assert hub.requests == []

    (tmp_path / "result.json").write_text(json.dumps(record))
    assert look_up_backbone(continued).preprocessing.mean == (0, 0, 0)
    assert get_hub_record(Model(backbone="resnet18")) is None


def test_a_run_records_the_revision_and_config_and_continues_without_the_hub(hub, photos, in_tmp_path):
    recipe = {"data": {"folder": photos}, "model": {"backbone": "hf://someone/tiny"}, "training": {"epochs": 1}}
    first = kerasrecipes.run(recipe, out="first")
    entry = json.loads((first.folder / "result.json").read_text())["backbone"]
    assert (entry["repository"], entry["revision"]) == ("someone/tiny", COMMIT)
    assert entry["configs"]["preprocessor_config.json"]["image_mean"] == [0.4, 0.5, 0.6]
    shutil.rmtree(hub.cache)
    hub.requests.clear()
    second = kerasrecipes.run(recipe | {"model": {"weights": "first"}}, out="second")
    assert second.result.backbone == entry and hub.requests == []


def test_the_commit_stays_when_another_program_updates_the_shared_cache(hub):
    model = Model(backbone="hf://someone/tiny")
    look_up_backbone(model)
    hf_hub_download("someone/tiny", "config.json", revision=OTHER_COMMIT)
    (hub.cache / "models--someone--tiny/refs/main").write_text(OTHER_COMMIT)
    assert look_up_backbone(model).revision == COMMIT
    assert scan_cache_dir(hub.cache).warnings == []


@pytest.mark.parametrize("revision", ["v2", OTHER_COMMIT])
def test_a_revision_selects_the_commit_of_the_weights(hub, revision):
    build_backbone(Model(backbone=f"hf://someone/tiny@{revision}"), (8, 8))
    assert f"/someone/tiny/resolve/{OTHER_COMMIT}/model.safetensors" in hub.requests


@pytest.mark.parametrize("revision", ["", "../main", "a b"])
def test_a_malformed_revision_is_rejected(hub, revision):
    with pytest.raises(InputError, match=r"owner/repo\[@revision\]"):
        look_up_backbone(Model(backbone=f"hf://someone/tiny@{revision}"))


def test_a_run_is_identified_by_its_commit(hub, photos, in_tmp_path):
    recipe = {"data": {"folder": photos}, "model": {"backbone": "hf://someone/tiny"}, "training": {"epochs": 1}}
    first = kerasrecipes.run(recipe, out="first")
    assert kerasrecipes.load_recipe("first/recipe.yaml").model.backbone == f"hf://someone/tiny@{COMMIT}"
    assert kerasrecipes.run("first/recipe.yaml", out="first").result == first.result
    assert kerasrecipes.load_recipe("first/recipe.yaml", {"model.weights": "first"}).model.earlier_run
    with pytest.raises(InputError, match=f"expected the revision of the run in .*{COMMIT}"):
        kerasrecipes.load_recipe(recipe, {"model.backbone": "hf://someone/tiny@v2", "model.weights": "first"})
    hf_hub_download("someone/tiny", "config.json", revision=OTHER_COMMIT)
    (hub.cache / "models--someone--tiny/refs/kerasrecipes/main").write_text(OTHER_COMMIT)
    with pytest.raises(InputError, match=r"model\.backbone"):
        kerasrecipes.run(recipe, out="first")
