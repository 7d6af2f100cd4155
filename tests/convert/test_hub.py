"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

import tiny
from converting import edit_json, write_adapter
from jaxinfer import CheckpointError
from jaxinfer_convert.finding import find_adapter, find_tokenizer
from jaxinfer_convert.locate import open_model, read_architecture
from jaxinfer_convert.overrides import Overrides
from serving import SMALL, Server, run_cli


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        folder, commit = self.server.folder, self.server.commit
        path = self.path.partition("?")[0]
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        if "/gated/" in path:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif "owner/model" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in path:
            listing = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            body = json.dumps(listing).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/model", "sha": commit, "siblings": siblings}).encode()
        elif path.rpartition("/")[2] not in files:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            body = files[path.rpartition("/")[2]]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.commit = tiny.write_model(tmp_path / "remote"), "a" * 40
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/gated", "is gated"),
        ("owner/typo", "spelling"),
        ("./no/such/folder", "Check the path"),
    ],
)
def test_a_bad_name_gets_one_line_with_the_cure(hub, tmp_path, name, words):
    result = run_cli("convert", name, tmp_path / "out", **hub.env)
    assert result.returncode == 1
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_new_commit_is_converted_again_and_a_cached_one_starts_offline(hub, tmp_path):
    def reply():
        with Server(
            "owner/model", *SMALL, "--download-dir", tmp_path / "kept", **hub.env
        ) as server:
            return server.complete("Hello")["choices"][0]["text"]

    first = reply()
    tiny.write_model(hub.folder, lambda tensors: tensors["model.norm.weight"].__imul__(-1))
    hub.commit = "b" * 40
    second = reply()
    assert second != first
    hub.shutdown()
    hub.server_close()
    assert reply() == second


@pytest.fixture
def set_online(hub, tmp_path, monkeypatch):
    """Points this process at the stand-in."""
    endpoint = hub.env["HF_ENDPOINT"]
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))
    return lambda online: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not online)


def test_overrides_hold_for_a_hub_model_online_and_offline(hub, set_online):
    edit_json(hub.folder / "config.json", architectures=["MyLlama"])
    overrides = Overrides({"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 999})
    for online in (True, False):
        set_online(online)
        assert read_architecture("owner/model", None, None, overrides).context == 999
        assert open_model("owner/model", overrides=overrides).spec.context == 999


def test_a_tokenizer_is_fetched_without_its_model(hub, set_online):
    for online in (True, False):
        set_online(online)
        files = {file.name for file in find_tokenizer("owner/model", None, None).iterdir()}
        assert files == {"config.json", "tokenizer.json", "tokenizer_config.json"}


def test_a_conversion_from_some_of_the_files_is_made_again(hub, set_online, caplog):
    edit_json(hub.folder / "generation_config.json", eos_token_id=5, top_k=3)
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        huggingface_hub.hf_hub_download("owner/model", name)
    set_online(False)
    assert open_model("owner/model").manifest.generation == {}
    assert "no generation_config.json or tokenizer_config.json" in caplog.text
    for online in (True, False):
        set_online(online)
        whole = open_model("owner/model")
        assert (whole.manifest.generation, whole.manifest.eos_token_ids[0]) == ({"top_k": 3}, 5)
        assert (whole.assets / "tokenizer_config.json").exists()
    assert caplog.text.count("is converted again") == 1


def test_the_last_conversion_serves_offline_after_a_plan_of_a_newer_commit(hub, set_online, caplog):
    first = open_model("owner/model")
    hub.commit = "b" * 40
    read_architecture("owner/model", None, None)
    set_online(False)
    assert open_model("owner/model") == first
    assert f"is served at commit {'a' * 40}" in caplog.text
    with pytest.raises(CheckpointError, match="is not cached"):
        open_model("owner/model", "another-branch")
    set_online(True)
    (hub.folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"no model\.safetensors"):
        open_model("owner/model")


def test_an_adapter_for_a_batch_is_fetched_without_any_base(hub, set_online):
    write_adapter(hub.folder, base_model_name_or_path="owner/gated")
    for online in (True, False):
        set_online(online)
        names = {file.name for file in find_adapter("owner/model", None).iterdir()}
        assert names >= {"adapter_config.json", "adapter_model.safetensors"}
        assert "model.safetensors" not in names


def test_a_repository_with_only_an_adapter_is_served(hub, set_online, tiny_folder):
    shutil.rmtree(hub.folder)
    write_adapter(hub.folder, base_model_name_or_path=str(tiny_folder))
    tuned = open_model("owner/model")
    assert tuned.manifest.digest != open_model(str(tiny_folder)).manifest.digest
    set_online(False)
    assert open_model("owner/model") == tuned


def test_downloads_that_cannot_be_written_name_the_variables(set_online, tmp_path):
    (tmp_path / "downloads").touch()
    with pytest.raises(CheckpointError, match=r"cannot be written .* JAXINFER_CACHE .* HF_HOME"):
        open_model("owner/model")
