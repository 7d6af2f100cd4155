"""The one path from an HTTP request to its answer, which every dialect shares."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web

from jaxinfer.engine.async_client import OutputStream
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.request import Output, Request
from jaxinfer_server import wire
from jaxinfer_server.admission import Admission
from jaxinfer_server.errors import ApiError
from jaxinfer_server.metrics import RequestTracker
from jaxinfer_server.response_store import ResponseStore

T = TypeVar("T")

TRACKER = web.RequestKey("tracker", RequestTracker)
# Less than this is handled on the event loop: a change of thread would cost more.
SMALL_BYTES = 2 << 10
# More than this is handled on one thread, which bounds the memory and delays no small request.
HUGE_BYTES = 1 << 20
BYTES_FOR_A_LOGPROB = 50
# A small body with one of these may still take long, to compile a grammar.
SLOW_FIELDS = re.compile("tools|format|structured|guided|output_config|^text$|parameters")


class Exchange(ABC):
    """One request in one dialect: it parses the body, and writes the answer."""

    requests: list[Request]
    streamed: bool

    @abstractmethod
    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        """The body of an answer that is not streamed."""

    @abstractmethod
    def delta(self, output: Output) -> bytes:
        """The events for one output, which may be none."""

    def closing(self, stream: OutputStream) -> bytes:
        """What follows the last delta of a stream that succeeded."""
        return b""

    def failure(self, error: ApiError, path: str) -> bytes:
        """The last event of a stream that failed."""
        return wire.events([error.body(path)])


class Service:
    def __init__(
        self,
        processor: InputProcessor,
        admission: Admission,
        names: list[str],
        source: str,
        client_timeout: float,
    ) -> None:
        self.processor = processor
        self.admission = admission
        self.names = names
        self.source = source
        self.client_timeout = client_timeout
        self.started = int(time.time())
        self.responses = ResponseStore()
        self._ordinary = ThreadPoolExecutor(4, "input")
        self.max_body_bytes = (
            wire.MAX_BODY_BYTES_WITH_IMAGES
            if processor.renderer.multimodal
            else wire.MAX_BODY_BYTES
        )
        self._slow = ThreadPoolExecutor(32, "input-slow")  # which also wait for remote images
        self._huge = ThreadPoolExecutor(1, "input-huge")

    def model_name(self, asked: Any, also: tuple[str, ...] = ()) -> str:
        if asked in (None, ""):
            return self.names[0]
        if asked in self.names or asked in also:
            return asked
        raise ApiError(
            404,
            f"The model {asked!r:.200} does not exist. This server has: {', '.join(self.names)}.",
            "model_not_found",
            "model",
        )

    async def read(self, request: web.Request, interpret: Callable[[dict[str, Any]], T]) -> T:
        """`interpret` gets the JSON body, and may run on another thread."""
        if (request.content_length or 0) > self.max_body_bytes:
            raise web.HTTPRequestEntityTooLarge(self.max_body_bytes, request.content_length or 0)
        async with wire.client_deadline(request, self.client_timeout):
            body = await request.read()
        fields = await self._compute(len(body), wire.parse_object, body)
        return await self.interpret(fields, len(body), interpret)

    async def interpret(
        self, fields: dict[str, Any], size: int, interpret: Callable[[dict[str, Any]], T]
    ) -> T:
        has_images = self.processor.renderer.multimodal and not {"messages", "input"}.isdisjoint(
            fields
        )
        if has_images or (size <= HUGE_BYTES and any(map(SLOW_FIELDS.search, fields))):
            return await asyncio.get_running_loop().run_in_executor(self._slow, interpret, fields)
        return await self._compute(size, interpret, fields)

    async def answer(
        self, request: web.Request, interpret: Callable[[dict[str, Any]], Exchange]
    ) -> web.StreamResponse:
        arrived_at = time.monotonic()
        self.admission.check_open()
        exchange = await self.read(request, interpret)
        with self.admission.generate(exchange.requests, arrived_at) as (stream, tracker):
            request[TRACKER] = tracker
            if exchange.streamed:
                return await self._stream(request, exchange, stream)
            choices = await stream.whole()
        return await self._compute(
            _size(choices), lambda: wire.json_response(exchange.whole(choices, stream))
        )

    async def _stream(
        self, request: web.Request, exchange: Exchange, stream: OutputStream
    ) -> web.StreamResponse:
        response = wire.event_stream()
        await response.prepare(request)

        async def send(data: bytes) -> None:
            async with wire.client_deadline(request, self.client_timeout):
                await response.write(data)

        async def send_at_once(output: Output) -> bool:
            """Only if nothing is queued, so that a slow reader's deltas are merged instead."""
            if output.logprobs or transport.get_write_buffer_size() or transport.is_closing():
                return False
            if data := exchange.delta(output):
                await writer.write(data, drain=False)
            return True

        transport: Any = request.transport
        writer: Any = request.writer

        def encode(outputs: list[Output]) -> bytes:
            return b"".join(map(exchange.delta, outputs))

        try:
            while outputs := await stream.take():
                if data := await self._compute(_size(outputs), encode, outputs):
                    await send(data)
                    stream.fast_path = send_at_once
            await send(exchange.closing(stream))
        except ConnectionError:
            raise
        except Exception as error:
            await send(exchange.failure(ApiError.of(error), request.path))
        return response

    async def _compute(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        if size < SMALL_BYTES:
            return work(*arguments)
        executor = self._huge if size > HUGE_BYTES else self._ordinary
        return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)


def _size(outputs: list[Output]) -> int:
    scores = sum(len(output.logprobs) + len(output.prompt_logprobs or ()) for output in outputs)
    return scores * BYTES_FOR_A_LOGPROB
