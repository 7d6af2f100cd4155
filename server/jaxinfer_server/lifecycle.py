"""Serving until a signal or a failure, and leaving no request without an ending."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from jaxinfer.engine.router import DataParallelRouter
from jaxinfer.executor.multihost import LeadingRunner
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer_server.app import Gate, create_app
from jaxinfer_server.bridge import Bridge
from jaxinfer_server.errors import ApiError
from jaxinfer_server.metrics import Metrics
from jaxinfer_server.service import Service

logger = logging.getLogger(__name__)

# How long errors get to reach their clients, and a failed server's 503 to reach a probe.
FAREWELL_SECONDS = 3


@dataclass(frozen=True)
class ServerOptions:
    source: str
    names: list[str]
    api_keys: list[str]
    max_queued_requests: int
    step_timeout: float
    shutdown_timeout: float
    client_timeout: float


async def serve(
    engine: DataParallelRouter,
    processor: InputProcessor,
    listener: socket.socket,
    options: ServerOptions,
) -> int:
    """Returns the exit code."""
    metrics = Metrics(options.names[0], engine.page_size, engine.load())
    bridge = Bridge(engine, metrics, options.max_queued_requests)
    service = Service(processor, bridge, options.names, options.source, options.client_timeout)
    gate = Gate(options.api_keys, options.client_timeout)
    # aiohttp's own log quotes malformed requests, keys and prompts included.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    runner = web.AppRunner(
        create_app(service, metrics, gate),
        handler_cancellation=True,  # which is how a client that leaves aborts its request
        access_log=None,
        shutdown_timeout=0.1,
    )
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    leader, follower_signalled = engine.engines[0].runner, asyncio.Event()
    if isinstance(leader, LeadingRunner):
        _watch_followers(leader, bridge, follower_signalled)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=2048).start()
    chores = [bridge.watch(options.step_timeout), metrics.log_throughput()]
    tasks = list(map(asyncio.create_task, chores))
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    logger.info("Ready: %s on http://%s:%d", options.names[0], address, port)

    await _until_any(None, signalled, follower_signalled, bridge.failed)
    if not bridge.failed.is_set():
        logger.info("Draining for up to %g s. A second signal ends it", options.shutdown_timeout)
        bridge.refusal = ApiError(503, "The server is shutting down. Try another.", "shutting_down")
        if not signalled.is_set():  # systemd signals every host at once, in any order
            await _until_any(1, signalled, gate.idle)
        signalled.clear()
        await _until_any(options.shutdown_timeout, gate.idle, signalled, bridge.failed)
        bridge.fail_all(
            ApiError(503, "The server shut down before the reply ended.", "shutting_down")
        )
    if bridge.failed.is_set():
        await asyncio.sleep(FAREWELL_SECONDS)
    else:
        await _until_any(FAREWELL_SECONDS, gate.idle)
    for task in tasks:
        task.cancel()
    await runner.cleanup()
    code = int(bridge.failed.is_set())
    if code or not bridge.close(FAREWELL_SECONDS):
        os._exit(code)  # an ordinary exit would wait for the device, which may never answer
    if isinstance(leader, LeadingRunner):
        leader.dismiss()
    return code


def _watch_followers(leader: LeadingRunner, bridge: Bridge, signalled: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def on_loss() -> None:
        logger.error("A host is gone")
        bridge.die("A host of the model is gone")

    def from_thread(callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # followers leave after the loop has closed
            loop.call_soon_threadsafe(callback)

    leader.watch(partial(from_thread, on_loss), partial(from_thread, signalled.set))


async def _until_any(seconds: float | None, *events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for wait in waits:
        wait.cancel()
