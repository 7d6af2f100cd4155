"""The engine client for an event loop. Everything here must be used on that loop."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator

from jaxinfer.engine.client import EngineClient
from jaxinfer.errors import EngineError
from jaxinfer.frontend.request import Deltas, Output, Request

# Sees each output as it arrives, with the time, before it is merged with others.
Observer = Callable[[Output, float], None]


class OutputStream:
    """The outputs of some requests, for one reader.

    Unread deltas are merged, so a slow reader holds no more than its whole reply.
    """

    def __init__(self, requests: list[Request], observer: Observer) -> None:
        self.requests = requests
        self.unfinished = sum(request.params.candidates for request in requests)
        self.prompt_tokens = sum(len(request.prompt_ids) for request in requests)
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.error: Exception | None = None
        # While the reader waits, this is offered each delta, which saves waking the reader's task
        # for every token. It returns whether it took the delta, and must never suspend.
        self.fast_path: Callable[[Output], Awaitable[bool]] | None = None
        self._observer = observer
        self._not_started = set(requests)
        self._unread = Deltas()
        self._waiter: asyncio.Future[None] | None = None

    async def take(self) -> list[Output]:
        """The unread deltas. The list is empty only once every choice has finished."""
        while not self._unread:
            if self.error:
                raise self.error
            if not self.unfinished:
                return []
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        outputs = list(self._unread.values())
        self._unread.clear()
        return outputs

    async def whole(self) -> list[Output]:
        """The finished choices of each request in turn."""
        merged = Deltas()
        while outputs := await self.take():
            for output in outputs:
                merged.add(output)
        return [choice for request in self.requests for choice in merged.choices(request)]

    async def push(self, output: Output, now: float) -> None:
        """An error in here fails this stream alone."""
        if self._not_started and not output.index and output.request in self._not_started:
            self._not_started.remove(output.request)
            self.cached_tokens += output.cached_tokens
        self.completion_tokens += len(output.token_ids)
        self.unfinished -= output.finish_reason is not None
        is_waiting = self._waiter is not None and not self._waiter.done()
        fast_path = self.fast_path if is_waiting and not output.finish_reason else None
        try:
            self._observer(output, now)
            if output.finish_reason == "error":
                raise EngineError(str(output.stop_reason))
            if not (fast_path and await fast_path(output)):
                self._unread.add(output)
                self._wake()
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class AsyncEngineClient:
    def __init__(self, client: EngineClient, on_failure: Callable[[], None] | None = None) -> None:
        """`on_failure` runs on the loop if the engine fails, and should call `fail_all`.

        Without it, open streams get an EngineError when the engine stops for any reason.
        """
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._streams: dict[Request, OutputStream] = {}
        self._steps: asyncio.Queue[list[Output]] = asyncio.Queue()
        self._dispatcher = self._loop.create_task(self._dispatch())
        self._on_failure = on_failure
        # Weakly, so that the client does not keep every loop that has used it.
        on_stop = weakref.WeakMethod(self._on_stop)
        client.stopped.add_done_callback(lambda _: (method := on_stop()) and method())

    @property
    def is_open(self) -> bool:
        return not (self._dispatcher.done() or self._loop.is_closed())

    def _on_stop(self) -> None:
        if not self._on_failure:
            self.from_thread(self.fail_all, self._client.stop_error())
            self.from_thread(self._dispatcher.cancel)
        elif self._client.stopped.exception():
            self.from_thread(self._on_failure)

    @contextlib.contextmanager
    def generate(self, requests: list[Request], observer: Observer) -> Iterator[OutputStream]:
        """Leaving the block aborts whatever is unfinished."""
        stream = OutputStream(requests, observer)
        self._streams |= dict.fromkeys(requests, stream)
        self._client.submit(requests, self._on_step)
        try:
            yield stream
        finally:
            self._client.abort(requests)
            for request in requests:
                del self._streams[request]

    def fail_all(self, error: Exception) -> None:
        for stream in self._streams.values():
            if stream.unfinished:
                stream.fail(error)

    def from_thread(self, callback: Callable[..., object], *arguments: object) -> None:
        """Run `callback` on the loop, unless the loop has closed. Any thread may call this."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *arguments)

    def close(self, timeout: float) -> bool:
        """Returns whether the engine's thread has stopped."""
        self._dispatcher.cancel()
        return self._client.close(timeout)

    def _on_step(self, outputs: list[Output]) -> None:
        self.from_thread(self._steps.put_nowait, outputs)

    async def _dispatch(self) -> None:
        while True:
            outputs = await self._steps.get()
            now = time.monotonic()
            for output in outputs:
                stream = self._streams.get(output.request)
                if stream and not stream.error:
                    await stream.push(output, now)
