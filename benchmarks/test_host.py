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
from jaxinfer.config.resolved import FrontendConfig, SchedulerConfig
from jaxinfer.engine.client import EngineClient
from jaxinfer.engine.core import SchedulerStats
from jaxinfer.engine.factory import create_engine
from jaxinfer.engine.task_factory import TaskFactory
from jaxinfer.executor.interface import ExecutorInfo, Forward
from jaxinfer.executor.packing import InputPacker
from jaxinfer.executor.sampler_launcher import DeviceResults, Launch
from jaxinfer.executor.sampling_inputs import Variant
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.renderer import load_renderer
from jaxinfer.frontend.defaults import RequestDefaults
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.request import Output
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_specs import FullKV
from jaxinfer_convert.locate import open_model
from jaxinfer_server.admission import Admission
from jaxinfer_server.app import routes
from jaxinfer_server.gate import Gate
from jaxinfer_server.metrics import Metrics
from jaxinfer_server.options import ServerOptions
from jaxinfer_server.service import Service

STREAMS, STEPS, STEP_SECONDS = 256, 100, 0.02
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": STEPS}


def load_processor(model):
    assets = open_model(model).assets
    tokenizer = load_tokenizer(assets)
    renderer = load_renderer(assets, None, tokenizer, FrontendConfig())
    return InputProcessor(
        tokenizer, renderer, len(tokenizer.token_bytes), 2048, frozenset(), RequestDefaults({})
    )


class StubExecutor:
    """Packs what a device would be sent, and answers with random tokens."""

    def __init__(self, vocab):
        self.info = ExecutorInfo(STREAMS, 2048, vocab, CacheLayout.of([FullKV("page")], 16), 8192)
        self._packer = InputPacker(tokens=2048, sequences=STREAMS, tables=1)
        self._draw = np.random.default_rng(0)

    def submit(self, command):
        if isinstance(command, Forward):
            self._packer.pack(command.plan.inputs)
            return None
        rows = np.arange(len(command.rows))
        tokens = self._draw.integers(self.info.padded_vocab, size=len(rows))
        launches = [Launch("head", rows, rows >= 0), Launch(Variant.SHORTLIST, rows, tokens)]
        return DeviceResults(command.rows["target"], launches)


def test_host_time_of_a_step(alternate, report, pytestconfig):
    processor = load_processor(pytestconfig.getoption("model"))
    gc.freeze()  # as the server does

    def seconds(_):
        vocab, config = processor.vocab_size, SchedulerConfig(STREAMS, (2048,), (STREAMS,))
        tasks = TaskFactory(processor.tokenizer, vocab, vocab, random.Random(0))
        engine = create_engine(config, None, tasks, StubExecutor(vocab))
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

    num_slots, block_size = STREAMS, 16

    @property
    def busy(self):
        return len(self.requests) == STREAMS

    def stats(self):
        return SchedulerStats(0, 0, 1, 0, 0)

    def abort(self, request):
        pass

    def add(self, request, owner):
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
    client, responses, done = (
        EngineClient(StubEngine(requests=[], steps=0)),
        [],
        asyncio.Condition(),
    )
    metrics = Metrics("model", client)
    service = Service(load_processor(model), Admission(client, metrics, 0), ["model"], "model", 60)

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

    options = ServerOptions(source="model", names=service.names)
    gate = Gate(options)
    app = gate.application()
    own = [web.post("/bare", bare), web.get("/clock", clock)]
    gate.open([*routes(service, None, options, metrics.render), *own])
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
