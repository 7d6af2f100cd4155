"""Between the engine's thread and the event loop. Only that thread touches the engine."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxinfer.engine.core import SchedulerStats
from jaxinfer.engine.router import DataParallelRouter
from jaxinfer.frontend.request import Output, Request
from jaxinfer_server.errors import ApiError
from jaxinfer_server.generation import Generation
from jaxinfer_server.metrics import Metrics

logger = logging.getLogger(__name__)

MAX_IMAGE_BYTES = 1 << 30  # of the tiles of open requests: a small file can make large ones


class Bridge:
    def __init__(self, engine: DataParallelRouter, metrics: Metrics, max_queued: int) -> None:
        self.failed = asyncio.Event()
        self.refusal: ApiError | None = None  # why no new request is taken
        self._engine = engine
        self._metrics = metrics
        self._max_queued = max_queued
        self._capacity = engine.slots + max_queued
        self._unfinished = 0
        self._image_bytes = 0
        self._generations: dict[Request, Generation] = {}
        self._inbox: queue.SimpleQueue[tuple[Callable[[Request], None], Request] | None]
        self._inbox = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._drive, name="engine", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        if self.refusal:
            raise ApiError(self.refusal.status, str(self.refusal), self.refusal.code)
        if self._unfinished >= self._capacity:
            raise ApiError(
                429,
                f"The queue is full (--max-queued-requests {self._max_queued}). Try again shortly.",
                "queue_full",
            )

    @contextmanager
    def generate(self, requests: list[Request], arrived_at: float) -> Iterator[Generation]:
        """Whatever is unfinished when the block is left is aborted, and its pages are freed."""
        self.check_open()
        pixels = sum(tile.pixels.nbytes for request in requests for tile in request.tiles)
        if pixels and self._image_bytes > MAX_IMAGE_BYTES:
            raise ApiError(429, "Too many images are waiting. Try again shortly.", "queue_full")
        self._image_bytes += pixels
        generation = Generation(requests, arrived_at, self._metrics)
        self._unfinished += generation.unfinished
        for request in requests:
            self._generations[request] = generation
            self._inbox.put((self._engine.add, request))
        try:
            yield generation
        finally:
            self._unfinished -= generation.unfinished
            self._image_bytes -= pixels
            self._metrics.cut_short(generation.unfinished, "error" if generation.error else "abort")
            for request in requests:
                del self._generations[request]
                if generation.unfinished:
                    self._inbox.put((self._engine.abort, request))

    def fail_all(self, error: ApiError) -> None:
        for generation in self._generations.values():
            if generation.unfinished:
                generation.fail(error)

    async def watch(self, step_timeout: float) -> None:
        """A hung step cannot be interrupted, only noticed."""
        while True:
            await asyncio.sleep(min(1, step_timeout / 4))
            since = self._busy_since
            if since is not None and time.monotonic() - since > step_timeout:
                logger.error("A step has hung for over %g s (--step-timeout)", step_timeout)
                return self.die("A step of the engine hung")

    def close(self, timeout: float) -> bool:
        """Whether the thread has ended."""
        self._inbox.put(None)
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _drive(self) -> None:
        try:
            while self._take_orders():
                outputs = self._engine.step()
                self._loop.call_soon_threadsafe(self._deliver, outputs, self._engine.load())
        except BaseException:
            # The device's buffers were donated to the failed step, so there is no way back.
            logger.exception("The engine failed")
            self._loop.call_soon_threadsafe(self.die, "A step of the engine failed")

    def _take_orders(self) -> bool:
        """Waits only while the engine is idle. False means stop."""
        self._busy_since = None
        orders = [] if self._engine.busy else [self._inbox.get()]
        self._busy_since = time.monotonic()
        orders += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for order in orders:
            if order is None:
                return False
            act, request = order
            act(request)
        return True

    def _deliver(self, outputs: list[Output], load: SchedulerStats) -> None:
        now = time.monotonic()
        self._metrics.stepped(outputs, load)
        for output in outputs:
            generation = self._generations.get(output.request)
            if generation and not generation.error:
                self._unfinished -= output.finish_reason is not None
                generation.push(output, now)

    def die(self, cause: str) -> None:
        self.refusal = ApiError(503, f"{cause}, so the server is exiting.", "engine_failed")
        self.fail_all(ApiError(500, f"{cause}. The server's log has the details.", "engine_failed"))
        self.failed.set()
