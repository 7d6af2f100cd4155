"""From an open port, through loading and serving, to a signal or a failure.

Every open request then finishes or gets an error.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from aiohttp import web

from jaxinfer_convert import progress
from jaxinfer_server import listener, open_routes
from jaxinfer_server.errors import ApiError
from jaxinfer_server.gate import Gate
from jaxinfer_server.options import ServerOptions

if TYPE_CHECKING:  # these take seconds to import, and the probes should answer before that
    from jaxinfer.engine.control import EngineControl
    from jaxinfer.executor.multihost import Followers
    from jaxinfer.frontend.input_processor import InputProcessor
    from jaxinfer_server.admission import Admission

logger = logging.getLogger(__name__)

# How long errors get to reach their clients, and a failed server's 503 to reach a probe.
GRACE_SECONDS = 3
SHUTTING_DOWN = "The server is shutting down. Try another."


class Engine(NamedTuple):
    control: "EngineControl"
    processor: "InputProcessor"
    followers: "Followers | None"


class _Signals:
    def __init__(self) -> None:
        self.arrived, self.repeated = asyncio.Event(), asyncio.Event()
        self.last = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._note, number)

    def _note(self, number: int) -> None:
        self.last = number
        (self.repeated if self.arrived.is_set() else self.arrived).set()


async def serve(
    load: Callable[[], Engine | None], sock: socket.socket, options: ServerOptions
) -> int | None:
    """Returns the exit code, or None if `load` finds that another host is the one to serve."""
    gate, signals = Gate(options), _Signals()
    url = listener.url(sock, is_secure=bool(options.certificate))
    async with _accepting(gate, sock, options):
        logger.info("Listening on %s. Requests wait until the model has loaded", url)
        refusal = ApiError(503, "The model failed to load. The log has the cause.", "load_failed")
        try:
            loading, loaded = asyncio.ensure_future(asyncio.to_thread(load)), asyncio.Event()
            loading.add_done_callback(lambda _: loaded.set())
            await _until_any(None, loaded, signals.arrived)
            if not loading.done():
                await _abandon_start(gate, signals.last)
            if not (engine := loading.result()):
                refusal = ApiError(503, "Another host serves this model.", "not_the_leader")
                return None
            admission, chores = _open(gate, engine, options)
        finally:
            if not gate.is_open:
                gate.never_open(refusal)
                await _until_any(GRACE_SECONDS, gate.idle)
        logger.info("Ready: %s on %s", options.names[0], url)
        await _until_drained(gate, admission, engine.followers, signals, options)
        for chore in chores:
            chore.cancel()
    code = int(admission.failed.is_set())
    if code or not admission.engine.close(GRACE_SECONDS):
        os._exit(code)  # an ordinary exit would wait for the device, which may never answer
    if engine.followers:
        engine.followers.dismiss()
    return code


@asynccontextmanager
async def _accepting(
    gate: Gate, sock: socket.socket, options: ServerOptions
) -> AsyncIterator[None]:
    # aiohttp's own log quotes malformed requests, keys and prompts included.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    runner = web.AppRunner(
        gate.application(open_routes.while_loading(gate.metrics.render)),
        handler_cancellation=True,  # so a client that disconnects aborts its request
        access_log=None,
        shutdown_timeout=0.1,
    )
    await runner.setup()
    assert runner.server is not None
    context = refreshing = None
    if options.certificate:
        context = options.certificate.context()
        refreshing = asyncio.create_task(options.certificate.refresh(context))
    server = await asyncio.get_running_loop().create_server(
        gate.connections.watching(runner.server),
        sock=sock,
        backlog=listener.BACKLOG,
        ssl=context,
        ssl_handshake_timeout=options.client_timeout if context else None,
    )
    try:
        yield
    finally:
        if refreshing:
            refreshing.cancel()
        server.close()
        await runner.cleanup()
        if gate.tracer:  # a collector that is gone must not hold up the exit
            (flushing := threading.Thread(target=gate.tracer.flush, daemon=True)).start()
            flushing.join(GRACE_SECONDS)


async def _abandon_start(gate: Gate, signal_number: int) -> None:
    """A compiler or a download cannot be interrupted. The cache is safe against a kill."""
    logger.info("Stopping before the model has loaded")
    gate.never_open(ApiError(503, SHUTTING_DOWN, "shutting_down"))
    await _until_any(GRACE_SECONDS, gate.idle)
    progress.hide_bars()
    for child in multiprocessing.active_children():  # a multi-host start converts in a child
        child.kill()
    os._exit(130 if signal_number == signal.SIGINT else 0)


def _open(
    gate: Gate, engine: Engine, options: ServerOptions
) -> tuple["Admission", list[asyncio.Task[None]]]:
    from jaxinfer_server import app
    from jaxinfer_server.admission import Admission
    from jaxinfer_server.metrics import Metrics
    from jaxinfer_server.service import Service

    control, processor, _ = engine
    metrics = Metrics(options.names[0], control.client, processor.adapters.device_slots)
    admission = Admission(control.client, metrics, options.max_queued_requests)
    service = Service(
        processor,
        admission,
        options.names,
        options.source,
        options.client_timeout,
        options.sse_keep_alive_interval,
    )
    gate.open(
        app.routes(service, control, options, lambda: metrics.render() + gate.metrics.render())
    )
    chores = [admission.watch(options.step_timeout)]
    if options.logs_throughput:
        chores.append(metrics.log_throughput())
    return admission, list(map(asyncio.create_task, chores))


async def _until_drained(
    gate: Gate,
    admission: "Admission",
    followers: "Followers | None",
    signals: _Signals,
    options: ServerOptions,
) -> None:
    follower_signalled = asyncio.Event()
    if followers:
        _watch_followers(followers, admission, follower_signalled)
    await _until_any(None, signals.arrived, follower_signalled, admission.failed)
    if not admission.failed.is_set():
        logger.info("Draining for up to %g s. A second signal ends it", options.shutdown_timeout)
        admission.refusal = ApiError(503, SHUTTING_DOWN, "shutting_down")
        # Every host may get a signal, in any order, so only this host's second one counts.
        await _until_any(options.shutdown_timeout, gate.idle, signals.repeated, admission.failed)
        admission.engine.fail_all(
            ApiError(503, "The server shut down before the reply ended.", "shutting_down")
        )
    if admission.failed.is_set():
        await asyncio.sleep(GRACE_SECONDS)
    else:
        await _until_any(GRACE_SECONDS, gate.idle)


def _watch_followers(
    followers: "Followers", admission: "Admission", signalled: asyncio.Event
) -> None:
    def on_loss() -> None:
        logger.error("A host is gone")
        admission.die("A host of the model is gone")

    from_thread = admission.engine.from_thread
    followers.watch(partial(from_thread, on_loss), partial(from_thread, signalled.set))


async def _until_any(seconds: float | None, *events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for wait in waits:
        wait.cancel()
