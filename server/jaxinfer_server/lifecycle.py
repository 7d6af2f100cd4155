"""Serving until a signal or a failure. Every open request then finishes or gets an error."""

import asyncio
import logging
import os
import signal
import socket
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web

from jaxinfer.engine.control import EngineControl
from jaxinfer.errors import StartupError
from jaxinfer.executor.multihost import Followers
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer_server import control_routes, lora_routes
from jaxinfer_server.admission import Admission
from jaxinfer_server.app import Gate, create_app
from jaxinfer_server.errors import ApiError
from jaxinfer_server.metrics import Metrics
from jaxinfer_server.service import Service

logger = logging.getLogger(__name__)

# How long errors get to reach their clients, and a failed server's 503 to reach a probe.
GRACE_SECONDS = 3
BACKLOG = 2048


@dataclass(frozen=True)
class ServerOptions:
    source: str
    names: list[str]
    api_keys: list[str]
    max_queued_requests: int
    step_timeout: float
    shutdown_timeout: float
    client_timeout: float
    has_control_routes: bool
    weights_root: Path | None
    may_load_adapters: bool


async def serve(
    control: EngineControl,
    processor: InputProcessor,
    followers: Followers | None,
    listener: socket.socket,
    options: ServerOptions,
) -> int:
    """Returns the exit code."""
    listen(listener)
    metrics = Metrics(options.names[0], control.client, processor.adapters.device_slots)
    admission = Admission(control.client, metrics, options.max_queued_requests)
    service = Service(processor, admission, options.names, options.source, options.client_timeout)
    gate = Gate(options.api_keys, options.client_timeout)
    # aiohttp's own log quotes malformed requests, keys and prompts included.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    more = lora_routes.routes(service, options.may_load_adapters, options.weights_root)
    if options.has_control_routes:
        more += control_routes.routes(service, control, options.weights_root)
    runner = web.AppRunner(
        create_app(service, metrics, gate, more),
        handler_cancellation=True,  # so a client that disconnects aborts its request
        access_log=None,
        shutdown_timeout=0.1,
    )
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    follower_signalled = asyncio.Event()
    if followers:
        _watch_followers(followers, admission, follower_signalled)
    await runner.setup()
    assert runner.server is not None
    accepting = await asyncio.get_running_loop().create_server(
        gate.connections.watching(runner.server), sock=listener, backlog=BACKLOG
    )
    chores = [admission.watch(options.step_timeout), metrics.log_throughput()]
    tasks = list(map(asyncio.create_task, chores))
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    logger.info("Ready: %s on http://%s:%d", options.names[0], address, port)

    await _until_any(None, signalled, follower_signalled, admission.failed)
    if not admission.failed.is_set():
        logger.info("Draining for up to %g s. A second signal ends it", options.shutdown_timeout)
        admission.refusal = ApiError(
            503, "The server is shutting down. Try another.", "shutting_down"
        )
        if not signalled.is_set():  # systemd signals every host at once, in any order
            await _until_any(1, signalled, gate.idle)
        signalled.clear()
        await _until_any(options.shutdown_timeout, gate.idle, signalled, admission.failed)
        admission.engine.fail_all(
            ApiError(503, "The server shut down before the reply ended.", "shutting_down")
        )
    if admission.failed.is_set():
        await asyncio.sleep(GRACE_SECONDS)
    else:
        await _until_any(GRACE_SECONDS, gate.idle)
    for task in tasks:
        task.cancel()
    accepting.close()
    await runner.cleanup()
    code = int(admission.failed.is_set())
    if code or not admission.engine.close(GRACE_SECONDS):
        os._exit(code)  # an ordinary exit would wait for the device, which may never answer
    if followers:
        followers.dismiss()
    return code


def listen(listener: socket.socket) -> None:
    """Two starts can both bind a port. Only the first to be ready can listen on it."""
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        raise StartupError(
            f"Port {listener.getsockname()[1]} was taken while the model loaded ({error}). "
            "Choose another --port."
        ) from None


def _watch_followers(followers: Followers, admission: Admission, signalled: asyncio.Event) -> None:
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
