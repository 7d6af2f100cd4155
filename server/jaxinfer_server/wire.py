"""JSON in, and JSON or server-sent events out."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web

from jaxinfer.errors import RequestError

MAX_BODY_BYTES = 16 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
MAX_NESTING = 64

T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def parse_object(body: bytes) -> dict[str, Any]:
    """A JSON object without its null fields, which mean the same as absent ones."""
    if body.count(b"[") + body.count(b"{") > MAX_NESTING and _nesting(body) > MAX_NESTING:
        raise RequestError(f"The body is nested more than {MAX_NESTING} deep. Flatten it.")
    try:
        value = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.")
    return without_nulls(value)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _nesting(body: bytes) -> int:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))


def typed(fields: dict[str, Any], kind: type[T]) -> T:
    """Unknown fields pass. As in vLLM, 16.0 and "16" count as 16."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        named = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        param = named[1] if named else None
        raise RequestError(f"Invalid {param or 'request'}: {error}.", param) from None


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


@asynccontextmanager
async def client_deadline(request: web.Request, seconds: float) -> AsyncIterator[None]:
    """Drop a client that stalls. Its transfer is left visibly unfinished."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError("the client stalled") from None
