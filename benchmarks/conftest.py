import socket
import subprocess
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cases
from jaxinfer.kernels.cpu import build
from jaxinfer.platform import host
from serving import SMOLLM, Server, wait_for

REPORT = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--model", default=SMOLLM)
    parser.addoption("--serve-flags", default="", help="more flags for `jaxinfer serve`")
    parser.addoption("--peer", help="the path of llama-server, or the URL of a running one")
    parser.addoption("--peer-model", help="the same weights as GGUF, if --peer is a path")
    parser.addoption("--peer-flags", default="", help="more flags for llama-server")
    parser.addoption("--openvino", help="a Python that has openvino-genai, to read --peer-model")
    parser.addoption("--rounds", type=int, default=5)
    parser.addoption("--chart", help="where to draw throughput against latency")


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("figures")
    for line in config.stash.get(REPORT, []):
        terminalreporter.line(line)


@pytest.fixture(scope="session")
def report(pytestconfig):
    return pytestconfig.stash.setdefault(REPORT, []).append


@pytest.fixture
def alternate(benchmark, pytestconfig):
    """Calls each contender with the round's number, in turn, and returns their median results.

    Round 0 only warms up.
    """

    def run(*contenders):
        rounds = []

        def one_round():
            rounds.append([contender(len(rounds)) for contender in contenders])

        benchmark.pedantic(one_round, rounds=pytestconfig.getoption("rounds"), warmup_rounds=1)
        benchmark.extra_info["rounds"] = rounds[1:]
        return np.median(rounds[1:], 0).tolist()

    return run


@pytest.fixture(scope="session")
def machine(tmp_path_factory, report):
    """Measured bytes and operations a second."""
    program, source = (
        tmp_path_factory.mktemp("machine") / "probe",
        Path(__file__).with_name("machine.cc"),
    )
    subprocess.run([*build.command(), "-I", build.SOURCES, source, "-o", program], check=True)
    bandwidth, flops = map(
        float, subprocess.check_output([program, str(host.cpu_threads())]).split()
    )
    report(f"{host.cpu_threads()} threads: {bandwidth / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s")
    return bandwidth, flops


@pytest.fixture(scope="session")
def serve(pytestconfig):
    flags = pytestconfig.getoption("serve_flags").split()
    return partial(Server, pytestconfig.getoption("model"), *flags)


@pytest.fixture(scope="session")
def ours(serve):
    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def corpus(ours):
    return ours.call("/tokenize", {"prompt": cases.real_text()})[1]["tokens"]


@pytest.fixture(scope="module")
def peer_url(pytestconfig):
    peer, model = pytestconfig.getoption("peer"), pytestconfig.getoption("peer_model")
    if peer and peer.startswith("http"):
        yield peer
        return
    if not (peer and model):
        pytest.skip("give --peer=URL, or --peer=PATH with --peer-model=GGUF")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {host.cpu_threads()} -np 16 -c {16 * 4352}"
    flags += f" --cache-ram 0 {pytestconfig.getoption('peer_flags')}"
    process = subprocess.Popen([peer, "-m", model, *flags.split()], stderr=subprocess.DEVNULL)

    def ready():
        assert process.poll() is None, "llama-server has exited"
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200
        except OSError:
            return False

    try:
        wait_for(ready, 300)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
