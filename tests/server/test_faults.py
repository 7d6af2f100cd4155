"""Every request ends with a finish reason or an explicit error."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from serving import SMALL, Server, parse_events, wait_for

LONG = {"prompt": "a", "max_tokens": 250, "ignore_eos": True}


@pytest.fixture
def start(tiny_folder, tmp_path):
    def start(*flags):
        command = sys.executable, Path(__file__).parents[1] / "support/faulty_server.py"
        fault = tmp_path / "fault"
        fault.write_text("")
        server = Server(tiny_folder, *SMALL, *flags, command=command, FAULT_FILE=str(fault))
        server.set_fault = fault.write_text
        return server

    return start


def open_stream(server):
    stream = server.client.completions.create(
        model=server.model, prompt="", stream=True, extra_body=LONG
    )
    next(stream)
    return stream


@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_dead_engine_fails_its_requests_and_exits(start, fault):
    with start("--step-timeout", "2") as server:
        server.set_fault("slow")
        stream, whole = open_stream(server), server.send("/v1/completions", LONG)
        wait_for(lambda: server.metric("num_requests_running") == 2)
        server.set_fault(fault)
        with pytest.raises(openai.APIError, match="step of the engine"):
            list(stream)
        assert whole.getresponse().status == 500
        assert server.call("/health")[0] == server.call("/v1/completions", LONG)[0] == 503
        assert server.process.wait(30) == 1


def test_sigterm_drains(start):
    with start() as server:
        server.set_fault("slow")
        stream = open_stream(server)
        assert psutil.Process(server.process.pid).children() == []  # so nothing can outlive it
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.call("/health")[0] == 503)
        assert server.call("/v1/completions", LONG)[0] == 503
        server.set_fault("")
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == 0


def test_the_end_of_the_drain_is_an_error_and_no_clean_close(start):
    with start("--shutdown-timeout", "0.5") as server:
        server.set_fault("slow")
        stream = open_stream(server)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert server.process.wait(30) == 0


def test_the_queue_is_bounded_and_leaving_frees_a_place(start):
    with start("--max-num-seqs", "2", "--max-queued-requests", "4") as server:
        server.set_fault("slow")
        bodies = [LONG | {"stream": index % 2 == 0} for index in range(6)]
        connections = [server.send("/v1/completions", body) for body in bodies]
        wait_for(lambda: server.metric("num_requests_waiting") == 4)
        refused = server.send("/v1/completions", LONG).getresponse()
        assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
        for connection in connections:
            connection.close()
        server.wait_until_idle()
        assert server.metric("request_success_total", finished_reason="abort") == 6
        assert server.metric("generation_tokens_total") < 250

        server.set_fault("")
        replies = list(
            ThreadPoolExecutor(20).map(server.call, ["/v1/completions"] * 20, [LONG] * 20)
        )
        served = [body for status, body in replies if status != 429]
        assert 6 <= len(served) < 20
        assert {body["usage"]["completion_tokens"] for body in served} == {250}
        assert len(server.complete("a", n=9, max_tokens=2)["choices"]) == 9


def test_a_stalled_reader_delays_nobody_and_is_dropped(start):
    with start("--client-timeout", "1") as server:
        heavy = LONG | {"n": 100, "logprobs": 20, "stream": True}
        stalled = server.send("/v1/completions", heavy)
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        status, events = server.call("/v1/completions", LONG | {"max_tokens": 5, "stream": True})
        assert (status, events[-1]) == (200, "[DONE]")
        wait_for(lambda: "/v1/completions 499" in server.log)
        server.wait_until_idle()
        stalled.close()

        late = server.send("/v1/completions", LONG | {"stream": True, "return_token_ids": True})
        wait_for(lambda: server.log.count("/v1/completions 200") == 2)
        *chunks, _ = parse_events(late.getresponse().read().decode())
        assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 250
