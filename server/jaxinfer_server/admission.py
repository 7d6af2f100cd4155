"""Which requests the server takes, and what it does when the engine fails."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jaxinfer.engine.async_client import AsyncEngineClient, OutputStream
from jaxinfer.engine.client import EngineClient
from jaxinfer.frontend.request import Request
from jaxinfer_server.errors import ApiError
from jaxinfer_server.metrics import Metrics, RequestTracker

logger = logging.getLogger(__name__)

MAX_IMAGE_BYTES = 1 << 30  # of the tiles of open requests: a small file can make large ones


class Admission:
    """Made and used on the event loop."""

    def __init__(self, client: EngineClient, metrics: Metrics, max_queued: int) -> None:
        self.failed = asyncio.Event()
        self.refusal: ApiError | None = None  # why no new request is taken
        self.engine = AsyncEngineClient(client, lambda: self.die("A step of the engine failed"))
        self._client = client
        self._metrics = metrics
        self._max_queued = max_queued
        self._unfinished = 0  # choices
        self._image_bytes = 0

    def check_open(self) -> None:
        if self.refusal:
            raise ApiError(self.refusal.status, str(self.refusal), self.refusal.code)
        if self._unfinished >= self._client.num_slots + self._max_queued:
            raise ApiError(
                429,
                f"The queue is full (--max-queued-requests {self._max_queued}). Try again shortly.",
                "queue_full",
            )

    @contextmanager
    def generate(
        self, requests: list[Request], arrived_at: float
    ) -> Iterator[tuple[OutputStream, RequestTracker]]:
        """Leaving the block aborts whatever is unfinished."""
        self.check_open()
        pixels = sum(tile.pixels.nbytes for request in requests for tile in request.tiles)
        if pixels and self._image_bytes > MAX_IMAGE_BYTES:
            raise ApiError(429, "Too many images are waiting. Try again shortly.", "queue_full")
        tracker = RequestTracker(self._metrics, arrived_at, self._on_finished)
        with self.engine.generate(requests, tracker.observe) as stream:
            self._unfinished += stream.unfinished
            self._image_bytes += pixels
            try:
                yield stream, tracker
            finally:
                self._unfinished -= stream.unfinished
                self._image_bytes -= pixels
                tracker.close(stream)

    def _on_finished(self) -> None:
        self._unfinished -= 1

    async def watch(self, step_timeout: float) -> None:
        """A hung step cannot be interrupted, only noticed."""
        while True:
            await asyncio.sleep(min(1, step_timeout / 4))
            since = self._client.busy_since
            if since is not None and time.monotonic() - since > step_timeout:
                logger.error("A step has hung for over %g s (--step-timeout)", step_timeout)
                return self.die("A step of the engine hung")

    def die(self, cause: str) -> None:
        self.refusal = ApiError(503, f"{cause}, so the server is exiting.", "engine_failed")
        error = ApiError(500, f"{cause}. The server's log has the details.", "engine_failed")
        self.engine.fail_all(error)
        self.failed.set()
