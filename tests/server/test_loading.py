"""A server whose port is open and whose model has not loaded yet."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from serving import JAXINFER, SMALL, Server, environment, run_cli, wait_for

HELD = sys.executable, str(Path(__file__).parents[1] / "support/held_server.py")
BODY = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
KEY = {"Authorization": "Bearer sesame"}


@contextmanager
def held(model, release, *flags):
    """It loads nothing until the file `release` exists."""
    server = Server(model, *SMALL, *flags, command=HELD, RELEASE_FILE=str(release))
    try:
        server.wait_until_listening()
        yield server
    finally:
        server.__exit__()


def waiting_request(server, path="/v1/completions"):
    connection = server.send(path, BODY, KEY)
    server.call("/health")  # by whose answer the other has been read
    return connection


def test_it_is_live_but_not_ready_and_early_requests_wait(tiny_folder, tmp_path):
    flags = "--api-key", "sesame", "--max-queued-requests", "2", "--root-path", "/llm"
    with held(tiny_folder, tmp_path / "go", *flags) as server:
        for path in ("/health/live", "/v2/health/live", "/", "/metrics", "/llm/health/live"):
            assert server.call(path)[0] == 200
        for path in ("/health", "/ping", "/v2/health/ready", "/v2/models/a/b/ready"):
            assert server.call(path)[0] == 503
        wait_for(lambda: "loading: Waiting (0%)" in server.call("/health")[1]["error"]["message"])
        assert server.call("/v1/completions", BODY)[0] == 401
        early = [waiting_request(server), waiting_request(server, "/llm/v1/completions")]
        assert server.call("/v1/completions", BODY, KEY)[0] == 429

        (tmp_path / "go").touch()
        for connection in early:
            assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 3
        assert [server.call(path)[0] for path in ("/health", "/health/live")] == [200, 200]
        phases = "Listening on", "Starting JAX", "Reading the weights", "Running each", "Ready:"
        places = list(map(server.log.index, phases))
        assert places == sorted(places)
        assert "\x1b" not in server.log


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_the_start_and_its_requests(tiny_folder, tmp_path, number, code):
    with held(tiny_folder, tmp_path / "go") as server:
        early = waiting_request(server)
        server.process.send_signal(number)
        assert json.load(early.getresponse())["error"]["code"] == "shutting_down"
        assert server.process.wait(30) == code


def test_a_failed_start_is_told_to_those_who_wait(tmp_path):
    with held(tmp_path / "absent", tmp_path / "go", "--log-format", "json") as server:
        early = waiting_request(server)
        second = run_cli("serve", "m", "--port", server.port)
        assert (second.returncode, "Choose another --host or --port" in second.stderr) == (1, True)
        (tmp_path / "go").touch()
        response = early.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (503, "load_failed")
        assert server.process.wait(30) == 1
        *_, last = map(json.loads, server.log.splitlines())
        assert (last["level"], "absent" in last["message"]) == ("CRITICAL", True)


@pytest.mark.slow
def test_a_terminal_shows_bars_and_gets_its_cursor_back(tiny_folder, tmp_path):
    ours, theirs = pty.openpty()
    env = environment(TERM="xterm", COLUMNS="120", JAXINFER_CACHE=str(tmp_path))
    command = [*JAXINFER, "serve", tiny_folder, "--port", "0", *SMALL]
    with subprocess.Popen(command, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        while b"Compiling the programs" not in shown or b"%" not in shown.rpartition(b"Compil")[2]:
            shown += os.read(ours, 1 << 16)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # the end of a terminal's output
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
    assert process.returncode == 130
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")
