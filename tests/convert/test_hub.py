"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tiny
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
