"""The one path from an HTTP request to its answer, which every dialect shares."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web

from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.request import Output, Request
from jaxinfer_server import wire
from jaxinfer_server.bridge import Bridge
from jaxinfer_server.errors import ApiError
from jaxinfer_server.generation import Generation

T = TypeVar("T")

GENERATION = web.RequestKey("generation", Generation)
# Work on less than this is quicker than a change of thread.
SMALL_BYTES = 2 << 10
# Work on more than this takes turns on one thread, which bounds its memory and delays no other.
HUGE_BYTES = 1 << 20
BYTES_FOR_A_LOGPROB = 50
# A small body with one of these may still take long, to compile a grammar.
SLOW_FIELDS = re.compile("tools|format|structured|guided|output_config|^text$|parameters")


class Exchange(ABC):
    """A dialect's reading of one request, and its way of writing the answer."""

    requests: list[Request]
    streamed: bool

    @abstractmethod
    def whole(self, choices: list[Output], generation: Generation) -> Any:
        """The body of an answer that is not streamed."""

    @abstractmethod
    def delta(self, output: Output) -> bytes:
        """Its events. There are none if it shows nothing."""

    def closing(self, generation: Generation) -> bytes:
        """What follows the last delta of a whole answer."""
        return b""

    def failure(self, error: ApiError, path: str) -> bytes:
        """The end of a stream that is not whole."""
        return wire.events([error.body(path)])


class Service:
    def __init__(
        self,
        processor: InputProcessor,
        bridge: Bridge,
        names: list[str],
        source: str,
        client_timeout: float,
    ) -> None:
        self.processor = processor
        self.bridge = bridge
        self.names = names
        self.source = source
        self.client_timeout = client_timeout
        self.started = int(time.time())
        self._ordinary = ThreadPoolExecutor(4, "intake")
        self.max_body_bytes = (
            wire.MAX_BODY_BYTES_WITH_IMAGES
            if processor.renderer.multimodal
            else wire.MAX_BODY_BYTES
        )
        self._slow = ThreadPoolExecutor(32, "intake-slow")  # which also wait for remote images
        self._huge = ThreadPoolExecutor(1, "intake-huge")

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
        self.bridge.check_open()
        exchange = await self.read(request, interpret)
        with self.bridge.generate(exchange.requests, arrived_at) as generation:
            request[GENERATION] = generation
            if exchange.streamed:
                return await self._stream(request, exchange, generation)
            choices = await generation.whole()
        return await self._compute(
            _size(choices), lambda: wire.json_response(exchange.whole(choices, generation))
        )

    async def _stream(
        self, request: web.Request, exchange: Exchange, generation: Generation
    ) -> web.StreamResponse:
        response = wire.event_stream()
        await response.prepare(request)

        async def send(data: bytes) -> None:
            async with wire.client_deadline(request, self.client_timeout):
                await response.write(data)

        def send_at_once(output: Output) -> bool:
            """Only where nothing is queued, so that a slow reader's deltas are merged."""
            if output.logprobs or transport.get_write_buffer_size() or transport.is_closing():
                return False
            if data := exchange.delta(output):
                transport.write(b"%x\r\n%b\r\n" % (len(data), data))
            return True

        transport: Any = request.transport
        is_chunked = transport and response.headers.get("Transfer-Encoding") == "chunked"

        def encode(outputs: list[Output]) -> bytes:
            return b"".join(map(exchange.delta, outputs))

        try:
            while outputs := await generation.take():
                if data := await self._compute(_size(outputs), encode, outputs):
                    await send(data)
                    generation.shortcut = send_at_once if is_chunked else None
            await send(exchange.closing(generation))
        except ApiError as error:
            await send(exchange.failure(error, request.path))
        return response

    async def _compute(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        if size < SMALL_BYTES:
            return work(*arguments)
        executor = self._huge if size > HUGE_BYTES else self._ordinary
        return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)


def _size(outputs: list[Output]) -> int:
    scores = sum(len(output.logprobs) + len(output.prompt_logprobs or ()) for output in outputs)
    return scores * BYTES_FOR_A_LOGPROB
