"""Which requests the server takes, and what it does when the engine fails."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jaxinfer.engine.async_client import AsyncEngineClient, OutputStream
from jaxinfer.engine.client import EngineClient
from jaxinfer.frontend.request import Output, Request
from jaxinfer_server.cost import AnswerMeter, expected_cost
from jaxinfer_server.errors import ApiError
from jaxinfer_server.metrics import Metrics, RequestTracker

logger = logging.getLogger(__name__)

MAX_OPEN_BYTES = 1 << 30  # the expected cost of all admitted requests
SPARED_BYTES = 1 << 20  # a request that costs less is never refused for its cost


class Admission:
    """Made and used on the event loop."""

    def __init__(self, client: EngineClient, metrics: Metrics, max_queued: int) -> None:
        self.failed = asyncio.Event()
        self.refusal: ApiError | None = None  # why no new request is taken
        self.engine = AsyncEngineClient(client, lambda: self.die("A step of the engine failed"))
        self._client = client
        self._metrics = metrics
        self._max_queued = max_queued
        self._open_requests = self._open_bytes = 0

    def check_open(self) -> None:
        if self.refusal:
            raise ApiError(self.refusal.status, str(self.refusal), self.refusal.code)
        if self._open_requests >= self._client.num_slots + self._max_queued:
            raise ApiError(
                429,
                f"The queue is full (--max-queued-requests {self._max_queued}). Try again shortly.",
                "queue_full",
            )

    @contextmanager
    def generate(
        self, requests: list[Request], arrived_at: float, is_streamed: bool = False, body: int = 0
    ) -> Iterator[tuple[OutputStream, RequestTracker]]:
        """Leaving the block aborts whatever is unfinished. `body` is the size of the request's."""
        self.check_open()
        cost = expected_cost(requests, is_streamed)
        memory = cost.memory + body
        if memory > SPARED_BYTES and self._open_bytes > max(MAX_OPEN_BYTES - memory, 0):
            raise ApiError(
                429, "Too many large requests are open. Try again shortly.", "queue_full"
            )
        tracker, meter = RequestTracker(self._metrics, arrived_at), AnswerMeter(cost)

        def observer(output: Output, now: float) -> None:
            if output.finish_reason == "abort":  # a reply that was cut off is no 200
                self._metrics.cut_short(1, "abort")
                raise ApiError(503, "A pause of the engine ended this reply. Retry.", "aborted")
            tracker.observe(output, now)
            if not is_streamed:
                meter.add(output)

        with self.engine.generate(requests, observer) as stream:
            self._open_requests += 1
            self._open_bytes += memory
            try:
                yield stream, tracker
            finally:
                self._open_requests -= 1
                self._open_bytes -= memory
                tracker.close(stream)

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
