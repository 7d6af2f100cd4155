"""The commands in deploy/, run on CPUs and on loopback, with a tiny model."""

import http.client
import json
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, contextmanager

import pytest

import tiny
from deployment import (
    DEPLOY,
    OVERLAYS,
    ROOT,
    container,
    image,
    pods,
    program,
    rendered,
    serve_arguments,
)
from serving import JAXINFER, SMALL, Server, environment, parse_events, wait_for

pytestmark = pytest.mark.slow

KEY = "from-the-secret"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def send(port, path, body=None, key=""):
    data = body and json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {key}"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
    return urllib.request.urlopen(request, timeout=300)


def status(*arguments, **keywords):
    """None if nothing listens."""
    try:
        with send(*arguments, **keywords) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except urllib.error.URLError:
        return None


def unfinished_request(port):
    """Its body never comes, so the server drains until it is closed."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Length": "2"}
    connection.request("POST", "/v1/completions", headers=headers)
    return closing(connection)


@contextmanager
def running(command, **keywords):
    with subprocess.Popen(command, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


class Group:
    """An overlay's pods as processes. A slice has two hosts."""

    def __init__(self, overlay, model, folder):
        self.containers = list(map(container, pods(rendered(overlay))))
        self.ports = [free_port() for _ in self.containers]
        self.processes, self.stack = [], ExitStack()
        self._model, self._folder, self._coordinator = model, folder, free_port()

    def start_next(self, *flags):
        index = len(self.processes)
        spec = self.containers[index]
        words = serve_arguments([str(self._model), *spec["args"][1:]], index, len(self.ports))
        words = [word.replace("0.0.0.0", "127.0.0.1") for word in words]
        words = [word.replace(":8482", f":{self._coordinator}") for word in words]
        values = {each["name"]: each.get("value", KEY) for each in spec["env"]}
        values.pop("HF_TOKEN", None)
        env = {name: value.replace("gs:/", str(self._folder)) for name, value in values.items()}
        command = [*JAXINFER, *words, f"--port={self.ports[index]}", *flags]
        self.processes.append(self.stack.enter_context(running(command, env=environment(**env))))

    def probe(self, kind):
        assert all(process.poll() is None for process in self.processes)
        return status(self.ports[0], self.containers[0][f"{kind}Probe"]["httpGet"]["path"])


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_pods_are_live_then_ready_then_drain(overlay, model, tmp_path):
    group = Group(overlay, model, tmp_path)
    with group.stack:
        group.start_next()  # a leader is live while its workers are still being scheduled
        assert wait_for(lambda: group.probe("liveness")) == 200
        assert group.probe("readiness") == 503
        for _ in group.containers[1:]:
            group.start_next()
        wait_for(lambda: (group.probe("liveness"), group.probe("readiness")) == (200, 200), 600)
        port, *workers = group.ports
        assert not any(status(worker, "/health/live") for worker in workers)
        request = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
        assert status(port, "/v1/completions", request) == 401
        with unfinished_request(port), send(port, "/v1/completions", request, KEY) as reply:
            for process in group.processes:
                process.terminate()
            wait_for(lambda: group.probe("readiness") == 503)
            assert group.probe("liveness") == 200
            assert parse_events(reply.read().decode())[-1] == "[DONE]"
        assert {process.wait(60) for process in group.processes} == {0}


@pytest.mark.parametrize("victim", [0, 1])
def test_a_slice_exits_as_a_whole_and_starts_again_on_the_same_ports(victim, model, tmp_path):
    group = Group("tpu-slice", model, tmp_path)
    with group.stack:
        for _ in range(2):
            for _ in group.containers:
                group.start_next(*SMALL, "--max-model-len=256")
            wait_for(lambda: group.probe("readiness") == 200, 600)
            group.processes[victim].send_signal(signal.SIGKILL)
            assert all(process.wait(60) for process in group.processes)
            group.processes.clear()


def test_the_cpu_image_installs_from_its_build_context_and_serves(tmp_path, tiny_folder):
    built, source, venv = image("cpu"), tmp_path / "src", tmp_path / "venv"
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    for name in (line[1:] for line in lines if line.startswith("!")):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip, *arguments = (word.replace("/src", str(source)) for word in built.pip_install)
    subprocess.run([venv / "bin" / pip, *arguments, "--quiet"], check=True)

    volume = tmp_path / "volume"
    env = {name: value.replace("/cache", str(volume)) for name, value in built.env.items()}
    with Server(tiny_folder, *SMALL, command=[venv / "bin/jaxinfer"], cwd="/", **env) as server:
        assert server.complete("a", ignore_eos=True)["usage"]["completion_tokens"] == 16
        assert "with the cpu kernels" in server.log
    assert list(volume.glob("jaxinfer/kernels/*.so"))


def test_nginx_passes_on_streams_and_large_bodies(tmp_path, server):
    port = free_port()
    site = (DEPLOY / "nginx.conf").read_text().replace("listen 80;", f"listen 127.0.0.1:{port};")
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = "".join(f"{kind}_temp_path {tmp_path / kind};" for kind in kinds)
    (config := tmp_path / "nginx.conf").write_text(
        f"user root; daemon off; master_process off; pid {tmp_path / 'pid'}; events {{}}\n"
        f"http {{ access_log off; {paths}\n{site.replace(':8000', f':{server.port}')} }}"
    )
    with running([program("nginx"), "-e", "stderr", "-c", config]):
        wait_for(lambda: status(port, "/health") == 200)
        request = {"prompt": "a", "max_tokens": 8, "ignore_eos": True, "stream": True}
        with send(port, "/v1/completions", request) as reply:
            assert parse_events(reply.read().decode())[-1] == "[DONE]"
        # The server's refusal of the prompt, not nginx's 413.
        assert status(port, "/v1/completions", {"prompt": "a " * 2**20}) == 400
