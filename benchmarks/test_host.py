"""The host's share of the work, for 256 streams with no device."""

import asyncio
import gc
import multiprocessing
import random
import socket
import time
from types import SimpleNamespace

import aiohttp
import numpy as np
import uvloop
from aiohttp import web

from jaxinfer import SamplingParams
from jaxinfer.config.options import EngineOptions
from jaxinfer.engine.core import EngineCore, SchedulerStats
from jaxinfer.executor.programs import Sizes, pack_plan
from jaxinfer.executor.sampler import RESULT
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.renderer import load_renderer
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.request import Output
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer_convert.locate import open_model
from jaxinfer_server.app import Gate, create_app
from jaxinfer_server.bridge import Bridge
from jaxinfer_server.metrics import Metrics
from jaxinfer_server.service import Service

STREAMS, STEPS, STEP_SECONDS = 256, 100, 0.02
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": STEPS}


def load_processor(model):
    assets = open_model(model).assets
    tokenizer = load_tokenizer(assets)
    renderer = load_renderer(assets, None, tokenizer, EngineOptions())
    return InputProcessor(tokenizer, renderer, len(tokenizer.token_bytes), 2048, frozenset(), {})


class StubRunner:
    """Packs what a device would be sent, and answers with random tokens."""

    def __init__(self, vocab):
        self.sizes, self.padded_vocab = Sizes(8192, 2048, STREAMS, (2048,), (STREAMS,)), vocab
        self._draw = np.random.default_rng(0)

    def forward(self, plan):
        pack_plan(plan, max(len(plan.tokens), STREAMS), STREAMS)

    def sample(self, rows, bans):
        return len(rows)

    def read(self, count):
        results = np.ones(count, RESULT)
        results["token"] = self._draw.integers(self.padded_vocab, size=count)
        return results


def test_host_time_of_a_step(alternate, report, pytestconfig):
    processor = load_processor(pytestconfig.getoption("model"))
    gc.freeze()  # as the server does

    def seconds(_):
        runner, scheduler = StubRunner(processor.vocab_size), Scheduler(8192, 16, STREAMS, 2048)
        engine = EngineCore(
            runner, scheduler, processor.tokenizer, processor.vocab_size, random.Random(0)
        )
        for number in range(STREAMS):
            engine.add(
                processor.request(
                    f"Story {number}:", SamplingParams(max_tokens=400, stop="\n\n\n?")
                )
            )
        while len(engine.step()) < STREAMS:
            pass
        start = time.perf_counter()
        assert sum(len(engine.step()) for _ in range(STEPS)) == STEPS * STREAMS
        return (time.perf_counter() - start) / STEPS

    report(f"host time of a step of {STREAMS} streams: {alternate(seconds)[0] * 1e3:.2f} ms")


class StubEngine(SimpleNamespace):
    """Once all the streams are there, gives each a word at every step."""

    slots, page_size = STREAMS, 16

    @property
    def busy(self):
        return len(self.requests) == STREAMS

    def load(self):
        return SchedulerStats(0, 0, 1, 0, 0, 0, 0)

    def add(self, request):
        self.requests.append(request)

    def step(self):
        if not self.busy:
            return []
        time.sleep(STEP_SECONDS)
        self.steps += 1
        ending = None if self.steps % STEPS else "length"
        outputs = [
            Output(request, 0, " word", [1], finish_reason=ending) for request in self.requests
        ]
        self.requests = [] if ending else self.requests
        return outputs


async def serve_both(model, listener):
    """/bare writes the real route's bytes in a loop. /clock tells the CPU time."""
    engine, responses, done = StubEngine(requests=[], steps=0), [], asyncio.Condition()
    metrics = Metrics("model", 16, engine.load())
    service = Service(load_processor(model), Bridge(engine, metrics, 0), ["model"], "model", 60)

    async def bare(request):
        event, response = (await request.json())["event"].encode(), web.StreamResponse()
        await response.prepare(request)
        responses.append(response)
        async with done:
            if len(responses) < STREAMS:
                await done.wait()
                return response
            for _ in range(STEPS):
                await asyncio.sleep(STEP_SECONDS)
                for each in responses:
                    await each.write(event)
            responses.clear()
            done.notify_all()
        return response

    async def clock(_):
        return web.json_response(time.thread_time())

    app = create_app(service, metrics, Gate([], 60))
    app.add_routes([web.post("/bare", bare), web.get("/clock", clock)])
    gc.freeze()
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.SockSite(runner, listener, backlog=2048).start()
    await asyncio.Future()


def run_server(*arguments):
    uvloop.run(serve_both(*arguments))


def test_streaming(alternate, report, pytestconfig):
    """The event loop's CPU time, from when every stream is open to when the last one ends."""
    body = dict(CHAT)

    async def seconds(path):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            responses = await asyncio.gather(
                *(session.post(path, json=body) for _ in range(STREAMS))
            )
            start = await (await session.get("/clock")).json()
            texts = await asyncio.gather(*(response.text() for response in responses))
            spent = await (await session.get("/clock")).json() - start
        assert all(text.count(" word") == STEPS for text in texts)
        body.setdefault("event", texts[0].split("\n\n")[2] + "\n\n")
        return spent / STEPS

    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        url, arguments = (
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            (pytestconfig.getoption("model"), listener),
        )
        server = multiprocessing.get_context("spawn").Process(target=run_server, args=arguments)
        server.start()
        try:
            own, bare = alternate(
                *(
                    lambda _, path=path: uvloop.run(seconds(path))
                    for path in ("/v1/chat/completions", "/bare")
                )
            )
        finally:
            server.kill()
    report(
        f"SSE: {own * 1e3:.2f} against a bare {bare * 1e3:.2f} ms a step: {own / bare:.2f} times"
    )
