"""jaxinfer over HTTP against OpenVINO GenAI, which has no server to pay for."""

import json
import subprocess
from pathlib import Path

import pytest

from jaxinfer.platform import host
from workloads import SAMPLING, WORKLOADS


@pytest.fixture(scope="module")
def peer_seconds(pytestconfig):
    python, model = pytestconfig.getoption("openvino"), pytestconfig.getoption("peer_model")
    if not (python and model):
        pytest.skip("give --openvino=PYTHON with --peer-model=GGUF")
    command = [python, Path(__file__).with_name("openvino_peer.py"), model, str(host.cpu_threads())]
    sampling = {name: value for name, value in SAMPLING.items() if name != "min_p"}

    def seconds(prompts, length):
        print(json.dumps([prompts, length, sampling]), file=peer.stdin, flush=True)
        return float(peer.stdout.readline())

    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        yield seconds


@pytest.mark.parametrize("workload", WORKLOADS[:3], ids=lambda workload: workload.name)
def test_openvino(alternate, report, peer_seconds, ours, corpus, workload):
    rounds, reply = workload.rounds(corpus), workload.reply_tokens

    def peer_rate(number):
        """Timed as `Workload.tokens_a_second` is."""
        seconds = peer_seconds(rounds[number], reply)
        if workload.is_prefill:
            return workload.prompt_tokens * workload.streams / seconds
        if workload.streams == 1:
            return (reply - 1) / (seconds - peer_seconds(rounds[number], 1))
        return workload.streams * reply / seconds

    peer, own = alternate(peer_rate, lambda n: workload.tokens_a_second(ours.url, rounds[n]))
    report(f"{workload.name:<20} {own:7.1f} against OpenVINO's {peer:7.1f}: {own / peer:.2f} times")
