"""Reading and preparing requests, within a bound on their memory and off the event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from aiohttp import web

from jaxinfer.frontend.pacing import POLL_SECONDS, Abandoned, Job, Lane
from jaxinfer_server import wire
from jaxinfer_server.errors import ApiError

T = TypeVar("T")

# Work on more bytes than this runs one at a time, which bounds its memory.
HUGE_BYTES = 1 << 20
ORDINARY_THREADS = 4
# For all the requests that are being read and prepared:
PAUSE_BYTES = 64 << 20  # past this, bodies are read one at a time
MAX_BYTES = 320 << 20  # past this, a request that needs more is refused
SPARED_BYTES = 1 << 20  # a request that holds less is neither paused nor refused


class Holding:
    """The memory of one request while it is read and prepared. Any thread may add to it."""

    def __init__(self, intake: "Intake") -> None:
        self.size = 0
        self._intake = intake

    def add(self, size: int) -> None:
        self.size += size
        if self.size > MAX_BYTES:
            message = f"The request needs more than {MAX_BYTES >> 20} MiB. Send less at once."
            raise ApiError(413, message, "request_too_large")
        if self.size > SPARED_BYTES and self._intake.held > MAX_BYTES:
            message = "Too many large requests are arriving. Try again shortly."
            raise ApiError(429, message, "queue_full")


class Intake:
    """Used on the event loop."""

    def __init__(self, max_body_bytes: int, client_timeout: float) -> None:
        self._max_body_bytes = max_body_bytes
        self._client_timeout = client_timeout
        self._holdings: set[Holding] = set()
        self._exempt: Holding | None = None  # reads on during a pause, so that some request ends
        self._ordinary, self._huge = Lane(ORDINARY_THREADS), Lane(1)

    @property
    def held(self) -> int:
        return sum(holding.size for holding in self._holdings.copy())

    @contextmanager
    def holding(self) -> Iterator[Holding]:
        self._holdings.add(holding := Holding(self))
        try:
            yield holding
        finally:
            self._holdings.remove(holding)
            if self._exempt is holding:
                self._exempt = None

    async def body(self, request: web.Request, holding: Holding) -> bytes:
        """Not `request.read`, which would keep the body for as long as the reply takes."""
        chunks = []
        self._check_size(request.content_length or 0)
        async with wire.client_deadline(request, self._client_timeout) as deadline:
            async for chunk in request.content.iter_any():
                chunks.append(chunk)
                holding.size += len(chunk)
                self._check_size(holding.size)
                while self._must_pause(holding):  # the client is not the one who is late
                    deadline.reschedule((deadline.when() or 0) + POLL_SECONDS)
                    await asyncio.sleep(POLL_SECONDS)
        return b"".join(chunks)

    async def run(self, work: Callable[[], T], size: int, holding: Holding) -> T:
        """On a thread of its own, so that one which waits for an image takes nobody's place."""
        job = Job(self._huge if size > HUGE_BYTES else self._ordinary, holding.add)
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(job.run(work))
            except Abandoned:
                pass
            except BaseException as error:
                future.set_exception(error)

        context = contextvars.copy_context()  # for the request's id in the log
        threading.Thread(target=context.run, args=[run], name="input", daemon=True).start()
        try:
            return await asyncio.wrap_future(future)
        finally:
            job.abandoned.set()

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise web.HTTPRequestEntityTooLarge(self._max_body_bytes, size)

    def _must_pause(self, holding: Holding) -> bool:
        if holding.size <= SPARED_BYTES or self.held <= PAUSE_BYTES:
            return False
        self._exempt = self._exempt or holding
        return self._exempt is not holding
