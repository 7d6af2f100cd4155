"""JSON in, and JSON or server-sent events out."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web

from jaxinfer.errors import RequestError
from jaxinfer.frontend import pacing

MAX_BODY_BYTES = 16 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
MAX_NESTING = 64
# Parsing holds the GIL, and `{},` takes 25 times its size in memory.
MAX_OBJECTS = 1 << 20  # strings, arrays and objects
MAX_VALUES = 1 << 22
OBJECT_BYTES, VALUE_BYTES = 80, 32

T = TypeVar("T")

_CHUNK = 1 << 18  # marks that are checked at once
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def parse_object(body: bytes) -> dict[str, Any]:
    """A JSON object without its null fields, which mean the same as absent ones."""
    if len(body) > MAX_OBJECTS or body.count(b"[") + body.count(b"{") > MAX_NESTING:
        pacing.memory_holder()(len(body) + _check_structure(body))
    try:
        value = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.")
    return without_nulls(value)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _check_structure(body: bytes) -> int:
    """Returns about how many bytes the parsed values take, besides their text."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    ends = values = depth = 0  # `ends` counts quotes and brackets, of which each object has two
    in_string = np.False_
    for start in range(0, len(structure), _CHUNK):
        marks = structure[start : start + _CHUNK]
        quotes = marks == ord('"')
        quoted = np.logical_xor.accumulate(quotes) ^ in_string
        marks, in_string = marks[~(quoted | quotes)], quoted[-1]
        brackets = marks[marks != ord(",")]
        ends += int(quotes.sum()) + len(brackets)
        values += len(marks) - len(brackets)
        if ends > 2 * MAX_OBJECTS or values > MAX_VALUES:
            raise RequestError(
                f"A body holds at most {MAX_VALUES:,} values, of which {MAX_OBJECTS:,} may be "
                "strings, arrays and objects. Send less at once.",
                code="request_too_large",
            )
        steps = np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1)
        if depth + steps.cumsum().max(initial=0) > MAX_NESTING:
            raise RequestError(f"The body is nested more than {MAX_NESTING} deep. Flatten it.")
        depth += int(steps.sum())
    return OBJECT_BYTES * ends // 2 + VALUE_BYTES * values


def typed(fields: dict[str, Any], kind: type[T]) -> T:
    """Unknown fields pass. As in vLLM, 16.0 and "16" count as 16."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        named = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        param = named[1] if named else None
        raise RequestError(f"Invalid {param or 'request'}: {error}.", param) from None


def encoded(value: Any) -> msgspec.Raw:
    """A part of a large answer. As JSON, it takes a fraction of the memory."""
    pacing.checkpoint()
    return msgspec.Raw(msgspec.json.encode(value))


def json_response(value: Any, status: int = 200, headers: Any = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def events(values: Iterable[Any]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(value) for value in values])


def named_events(values: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(
        b"event: %b\n%b" % (value["type"].encode(), events([value])) for value in values
    )


def event_stream() -> web.StreamResponse:
    return web.StreamResponse(
        headers={
            "Content-Type": "text/event-stream; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
    )


@contextmanager
def keeping_alive(request: web.Request, seconds: float) -> Iterator[None]:
    """Comments keep an event stream from being silent for longer than `seconds`, unless it is 0."""
    transport: Any = request.transport
    writer: Any = request.writer

    async def comment_when_silent() -> None:
        # It polls twice in each interval, so that no token has to reset a timer.
        while True:
            sent = writer.output_size
            await asyncio.sleep(seconds / 2)
            is_stuck = transport.is_closing() or transport.get_write_buffer_size()
            if writer.output_size == sent and not is_stuck:
                await writer.write(b": keep-alive\n\n", drain=False)
                await asyncio.sleep(seconds / 2)

    task = asyncio.create_task(comment_when_silent()) if seconds else None
    try:
        yield
    finally:
        if task:
            task.cancel()


@asynccontextmanager
async def client_deadline(request: web.Request, seconds: float) -> AsyncIterator[asyncio.Timeout]:
    """Drop a client that stalls. Its transfer is left visibly unfinished."""
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield deadline
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError("the client stalled") from None
