"""No request harms another. benchmarks/test_isolation.py has the timings and the memory."""

import asyncio
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import heavy
import text_engine
from jaxinfer import RequestError
from jaxinfer.frontend import pacing
from jaxinfer.frontend.multimodal.sources import read_url
from jaxinfer.frontend.request import Output, TokenLogprobs
from jaxinfer_server import cost, intake
from jaxinfer_server.dialects import tokenization
from jaxinfer_server.errors import ApiError
from serving import JAXINFER, SMALL, Server, wait_for

PATH = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 250, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_folder):
    limited = "sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *JAXINFER
    flags = *SMALL, "--client-timeout", "5", "--scheduling-policy", "priority"
    with Server(tiny_folder, *flags, command=limited) as running:
        yield running


@pytest.mark.parametrize("name", ["chain of $refs", "allowed ids", "empty objects"])
def test_a_heavy_input_is_answered_or_refused(server, name):
    count, _, statuses = heavy.HEAVY[name]
    with ThreadPoolExecutor(count) as pool:
        replies = pool.map(server.call, [PATH] * count, [heavy.encoded(name)] * count)
        assert {status for status, _ in replies} <= statuses
    assert server.complete("a")["choices"]


def test_a_request_with_thousands_of_replies_leaves_room_for_others(server):
    hog = server.send(PATH, ENDLESS | {"prompt": heavy.MANY, "max_tokens": 100, "stream": True})
    wait_for(lambda: server.metric("num_requests_waiting") > 3000)
    assert server.complete("b", max_tokens=5, ignore_eos=True)["usage"]["completion_tokens"] == 5
    assert server.metric("num_requests_waiting") > 3000
    hog.close()
    server.wait_until_idle()


def test_a_low_priority_waits_for_the_others(server):
    hog = server.send(PATH, ENDLESS | {"n": 1024, "stream": True})
    wait_for(lambda: server.metric("num_requests_waiting") > 900)
    patient = server.send(PATH, {"prompt": "b", "max_tokens": 1, "priority": 1})
    server.complete("c", max_tokens=20, ignore_eos=True, priority=-1)
    patient.sock.setblocking(False)
    with pytest.raises(BlockingIOError):
        patient.sock.recv(1)
    patient.sock.settimeout(60)
    hog.close()
    assert patient.getresponse().status == 200


def test_a_priority_needs_its_policy():
    with pytest.raises(RequestError, match="--scheduling-policy priority"):
        text_engine.processor().request("a", text_engine.params(), priority=1)


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST /v1/comp", b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"],
)
def test_idle_connections_hold_up_nobody(server, sent):
    stream = server.send(PATH, ENDLESS | {"n": 8, "stream": True}).getresponse()
    with ExitStack() as stack:
        for _ in range(150):
            last = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
            last.sendall(sent)
        assert server.call("/health")[0] == 200
        assert stream.read().endswith(b"data: [DONE]\n\n")
        if not sent:
            assert last.recv(1) == b""  # at --client-timeout


def test_what_prompts_share_is_prepared_once():
    params = text_engine.params({"regex": "a+"}, stop=["x"], bad_words=["b"])
    first, second = text_engine.processor().requests(["a", "b"], params)
    assert (first.stops, first.mask) == (second.stops, second.mask)
    assert first.grammar is second.grammar


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        (1, {"n": 1024, "prompt_logprobs": 20}, "1,048,576 logprobs"),
        (1, {"n": 1024, "logprobs": 20}, "1,048,576 logprobs"),
        (90, {"n": 1024}, "16,777,216 prompt tokens"),
    ],
)
def test_a_product_is_bounded(prompts, options, words):
    requests = text_engine.processor().requests(
        [[5] * 200] * prompts, text_engine.params(**options)
    )
    with pytest.raises(RequestError, match=words):
        cost.expected_cost(requests, is_streamed=False)


def test_counting_tokens_is_bounded_in_tokens(monkeypatch):
    monkeypatch.setattr(tokenization, "MAX_TOKENS", 100)
    assert len(tokenization._tokens(text_engine.processor(), " a" * 100, False)) == 100
    with pytest.raises(RequestError, match="at most 100 tokens"):
        tokenization._tokens(text_engine.processor(), "你" * 34, False)


def test_an_answer_that_outgrows_the_limit_is_an_error():
    meter = cost.AnswerMeter(cost.Cost(0, prompt_logprobs=cost.MAX_LOGPROBS - 3))
    output = Output(None, 0, "", [1], [TokenLogprobs(1, 0, 1, [(1, 0)])])
    meter.add(output)
    with pytest.raises(RequestError, match="logprobs"):
        meter.add(output)


async def prepare(through, work):
    with through.holding() as holding:
        return await through.run(work, 1, holding)


def test_slow_image_hosts_hold_up_nobody_and_fetches_end_with_their_clients():
    async def main():
        connected = []

        async def stall(reader, writer):
            connected.append(writer)
            await reader.read()
            connected.remove(writer)
            writer.close()

        async def until(condition):
            while not condition():
                await asyncio.sleep(0.01)

        async with await asyncio.start_server(stall, "127.0.0.1") as host, asyncio.timeout(9):
            url = f"http://127.0.0.1:{host.sockets[0].getsockname()[1]}/"
            through = intake.Intake(1, 1)
            fetches = [
                asyncio.create_task(prepare(through, lambda: read_url(url, ["127.0.0.1"])))
                for _ in range(40)
            ]
            await until(lambda: len(connected) == 40)
            assert await prepare(through, lambda: "text") == "text"
            assert not any(fetch.done() for fetch in fetches)
            for fetch in fetches:
                fetch.cancel()
            await until(lambda: not connected)

    asyncio.run(main())


def test_long_preparations_take_turns_and_end_with_their_clients():
    started = threading.Semaphore(0)

    def endless_prompts():
        started.release()
        while True:
            yield [5]

    def endless():
        text_engine.processor().requests(endless_prompts(), text_engine.params())

    async def main():
        through = intake.Intake(1, 1)
        jobs = [asyncio.create_task(prepare(through, endless)) for _ in range(6)]
        for _ in jobs:
            await asyncio.to_thread(started.acquire)
        assert await prepare(through, lambda: "chat") == "chat"
        for job in jobs:
            job.cancel()

    asyncio.run(main())
    wait_for(lambda: not any(thread.name == "input" for thread in threading.enumerate()))


def test_the_memory_of_requests_in_preparation_is_bounded():
    def hold(size):
        return lambda: pacing.memory_holder()(size)

    async def main():
        through = intake.Intake(1, 1)
        with pytest.raises(ApiError, match=re.escape("more than 320 MiB")):
            await prepare(through, hold(intake.MAX_BYTES + 1))
        with through.holding() as large:
            large.add(intake.MAX_BYTES)
            await prepare(through, hold(1000))
            with pytest.raises(ApiError, match="Too many large requests"):
                await prepare(through, hold(2 << 20))
        await prepare(through, hold(2 << 20))

    asyncio.run(main())
