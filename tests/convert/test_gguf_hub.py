"""REPO:QUANT, against a stand-in for the hub on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from gguf_files import Contents, write_case
from jaxinfer import CheckpointError
from jaxinfer_convert.locate import open_model, read_architecture


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        folder, commit, path = self.server.folder, self.server.commit, self.path.partition("?")[0]
        files = {str(file.relative_to(folder)): file for file in folder.rglob("*.gguf")}
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        name = re.sub(r".*/resolve/[^/]+/", "", path)
        if "owner/gated" in path:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif "owner/model" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif path.startswith("/api/"):
            listed = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/model", "sha": commit, "siblings": listed}).encode()
        elif name not in files:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            body = files[name].read_bytes()
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            if last := self.headers.get("Range", "").partition("-")[2]:
                status, body = 206, body[: int(last) + 1]
            elif self.command == "GET":
                self.server.downloads.append(name)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.commit, server.downloads = tmp_path / "remote", "a" * 40, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_named_quantization_is_downloaded_and_it_starts_offline(
    hub, tmp_path, monkeypatch
):
    contents = Contents.read(write_case(hub.folder, "idefics3"))
    contents.quantized(["Q8_0"]).write(hub.folder / "Q8_0/model-Q8_0.gguf", split_max_tensors=12)
    first = open_model("owner/model:q8_0")
    assert first.spec.vision
    assert first.spec.blocks
    shards = [f"Q8_0/model-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert hub.downloads == [*shards, "mmproj-F32.gguf"]
    assert open_model("owner/model:q8_0").path == first.path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree(first.path)
    assert open_model("owner/model:q8_0").manifest == first.manifest  # from the downloads
    shutil.rmtree(tmp_path / "downloads")
    assert open_model("owner/model:q8_0").path == first.path
    with pytest.raises(CheckpointError, match="is not cached and could not be downloaded"):
        open_model("owner/model:F32")
    assert len(hub.downloads) == 3


def test_a_file_that_another_tool_has_downloaded_is_found_offline(hub, monkeypatch):
    write_case(hub.folder, "yarn")
    huggingface_hub.hf_hub_download("owner/model", "model-F32.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_architecture("owner/model:F32", None, None).hidden_size == 64


@pytest.mark.slow
def test_a_new_commit_is_converted_again(hub):
    write_case(hub.folder, "yarn")
    first = open_model("owner/model:F32")
    write_case(hub.folder, "head-dim")
    hub.commit = "b" * 40
    assert open_model("owner/model:F32").spec != first.spec


@pytest.mark.parametrize("case", ["llama3", "gemma4_e2b", "qwen3_vl"])
def test_a_plan_reads_only_the_headers(hub, case):
    file = write_case(hub.folder, case)
    long_header = {"general.description": "long" * 50_000}
    Contents.read(file).changed(long_header).quantized().write(file)
    spec = read_architecture("owner/model:F32", None, None)
    assert spec.parameters() == read_architecture(str(file), None, None).parameters()
    assert not hub.downloads


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/model:F32", "owner/model/model-F32.gguf: `tokenizer.ggml.pre` is 'new'"),
        ("owner/model:Q8_0", "owner/model/cut-Q8_0.gguf is cut off"),
        ("owner/model:Q6_K", "lacks the shard half-Q6_K-00002-of-00002.gguf"),
        ("owner/model:Q4_K_M", "Choose from cut-Q8_0.gguf"),
        ("owner/model", "as in owner/model:Q4_K_M"),
        ("owner/gated:F32", "is gated"),
        ("owner/typo:F32", "spelling"),
    ],
)
def test_a_refusal_comes_before_any_download(hub, name, words):
    file = write_case(hub.folder, "yarn")
    (hub.folder / "cut-Q8_0.gguf").write_bytes(file.read_bytes()[:-100])
    (hub.folder / "half-Q6_K-00001-of-00002.gguf").touch()
    Contents.read(file).changed({"tokenizer.ggml.pre": "new"}).write(file)
    with pytest.raises(CheckpointError, match=re.escape(words)):
        open_model(name)
    assert not hub.downloads
