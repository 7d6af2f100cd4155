"""What a bystander's stream suffers while each heavy input runs, on a tiny Llama.

The server runs under a cap on its data segment. Its growth is the peak of the proportional set
size of all its processes, over what they had just before the input.
"""

import gc
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import heavy
import tiny
from serving import Server

PATH = "/v1/completions"
BYSTANDER = {"prompt": "b", "max_tokens": 200, "ignore_eos": True, "stream": True}
PATIENCE_SECONDS = 40
HEADROOM = 2 << 30  # of the cap. It counts threads' stacks and what was mapped but never touched


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2048)
    with Server(folder, "--num-blocks", "1024", "--step-timeout", "3") as running:
        running.complete("a", structured_outputs={"regex": "a"})  # starts the fork server
        process = psutil.Process(running.process.pid)
        cap = process.memory_info().data + HEADROOM
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        yield running


def memory(server):
    main, total = psutil.Process(server.process.pid), 0
    for process in (main, *main.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def longest_gap(server, done):
    """Between two events, or from a request to its first."""
    longest, last = 0, time.monotonic()
    while not done.is_set():
        response = server.send(PATH, BYSTANDER | {"return_token_ids": True}).getresponse()
        assert response.status == 200
        for line in response:
            assert b'"error"' not in line
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
    return longest


def watch(server, done):
    peak = slowest = 0
    while not done.wait(0.05):
        started = time.monotonic()
        assert server.call("/health")[0] == 200
        slowest, peak = max(slowest, time.monotonic() - started), max(peak, memory(server))
    return peak, slowest


def status_of(server, body):
    """The answer is not parsed, which would stall this process's other threads."""
    connection = server.send(PATH, body)
    connection.sock.settimeout(PATIENCE_SECONDS)
    try:
        response = connection.getresponse()
    except TimeoutError:
        connection.close()
        return heavy.GAVE_UP
    while response.read(1 << 20):
        pass
    return response.status


@pytest.mark.parametrize("name", heavy.HEAVY)
def test_a_bystander(server, report, name):
    (count, _, allowed), body, done = heavy.HEAVY[name], heavy.encoded(name), threading.Event()
    gc.collect()
    before = memory(server)
    with ThreadPoolExecutor(count + 2) as pool:
        gap, watched = pool.submit(longest_gap, server, done), pool.submit(watch, server, done)
        started = time.monotonic()
        try:
            statuses = set(pool.map(status_of, [server] * count, [body] * count))
            seconds = time.monotonic() - started
            time.sleep(0.5)
        finally:
            done.set()
    peak, health = watched.result()
    growth = (peak - before) / 1e6
    report(
        f"{name:18} {sorted(statuses)} in {seconds:4.1f} s; longest gap {gap.result():.2f} s, "
        f"/health {health:.2f} s, growth {growth:3.0f} MB"
    )
    assert statuses <= allowed
    assert gap.result() < 1
    assert growth < 500
