"""The one path from an HTTP request to its answer, which every dialect shares."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from jaxinfer.engine.async_client import OutputStream
from jaxinfer.errors import StartupError
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.request import Output, Request
from jaxinfer.scheduling.sequence import Adapter
from jaxinfer_server import wire
from jaxinfer_server.admission import Admission
from jaxinfer_server.errors import ApiError
from jaxinfer_server.intake import Intake
from jaxinfer_server.record import RECORD
from jaxinfer_server.response_store import ResponseStore

T = TypeVar("T")

BODY_BYTES = web.RequestKey("body_bytes", int)
# Less than this is handled on the event loop: a change of thread would cost more.
SMALL_BYTES = 2 << 10
# A small body with one of these may still take long, to compile a grammar or to recall a response.
SLOW_FIELDS = re.compile(
    "tools|functions|format|structured|guided|output_config|^text$|parameters|^input|^previous"
)


class Exchange(ABC):
    """One request in one dialect: it parses the body, and writes the answer."""

    requests: list[Request]
    streamed: bool

    @abstractmethod
    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        """The body of an answer that is not streamed."""

    def delta(self, output: Output) -> bytes:
        """The events for one output, which may be none. Only a dialect that streams has any."""
        return b""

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
        keep_alive_interval: float = 0,
    ) -> None:
        if taken := set(names) & processor.adapters.all().keys():
            raise StartupError(f"An adapter has the model's own name, {taken.pop()}. Rename it.")
        self.processor = processor
        self.admission = admission
        self.names = names
        self.source = source
        self.client_timeout = client_timeout
        self._keep_alive_interval = keep_alive_interval
        self.started = int(time.time())
        self.responses = ResponseStore()
        self.max_body_bytes = (
            wire.MAX_BODY_BYTES_WITH_IMAGES
            if processor.renderer.multimodal
            else wire.MAX_BODY_BYTES
        )
        self._intake = Intake(self.max_body_bytes, client_timeout)

    def model_name(self, asked: Any, also: tuple[str, ...] = ()) -> str:
        self.adapter(asked, also)
        return asked or self.names[0]

    def adapter(self, asked: Any, also: tuple[str, ...] = ()) -> Adapter | None:
        """That which a request's `model` names, or None for the model itself."""
        if isinstance(asked, str) and (loaded := self.processor.adapters.find(asked)):
            return loaded.adapter
        if asked in (None, "") or asked in self.names or asked in also:
            return None
        names = ", ".join([*self.names, *map(str, self.processor.adapters.all())])
        message = f"The model {asked!r:.200} does not exist. This server has: {names:.2000}."
        raise ApiError(404, message, "model_not_found", "model")

    async def read(self, request: web.Request, interpret: Callable[[dict[str, Any]], T]) -> T:
        """`interpret` gets the JSON body, and may run on another thread."""
        with self._intake.holding() as holding:
            body = await self._intake.body(request, holding)
            request[BODY_BYTES] = len(body)
            if len(body) < SMALL_BYTES and self._is_quick(fields := wire.parse_object(body)):
                return interpret(fields)
            return await self._intake.run(
                lambda: interpret(wire.parse_object(body)), len(body), holding
            )

    def _is_quick(self, fields: dict[str, Any]) -> bool:
        may_have_images = self.processor.renderer.multimodal and "messages" in fields
        return not (may_have_images or any(map(SLOW_FIELDS.search, fields)))

    async def answer(
        self, request: web.Request, interpret: Callable[[dict[str, Any]], Exchange]
    ) -> web.StreamResponse:
        arrived_at = time.monotonic()
        self.admission.check_open()
        exchange = await self.read(request, interpret)
        with self.admission.generate(
            exchange.requests, arrived_at, exchange.streamed, request[BODY_BYTES]
        ) as (stream, tracker):
            request[RECORD].tracker, request[RECORD].params = tracker, exchange.requests[0].params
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
            with wire.keeping_alive(request, self._keep_alive_interval):
                while outputs := await stream.take():
                    if data := await self._compute(_size(outputs), partial(encode, outputs)):
                        await send(data)
                        stream.fast_path = send_at_once
            await send(exchange.closing(stream))
        except ConnectionError:
            raise
        except Exception as error:
            request[RECORD].error = failure = ApiError.of(error)
            await send(exchange.failure(failure, request.path))
        return response

    async def _compute(self, size: int, work: Callable[[], T]) -> T:
        if size < SMALL_BYTES:
            return work()
        with self._intake.holding() as holding:
            return await self._intake.run(work, size, holding)


def _size(outputs: list[Output]) -> int:
    """About how many bytes their JSON has."""
    size = 0
    for output in outputs:
        size += len(output.text) + (0 if output.pooled is None else 20 * len(output.pooled))
        for scores in (output.logprobs, output.prompt_logprobs):
            size += 50 * len(scores) * (1 + len(scores[0].top)) if scores else 0
    return size
