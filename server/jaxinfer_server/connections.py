"""Connections that ask for nothing must not use up the descriptors that others need."""

import asyncio
import resource
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

MAX_CONNECTIONS = 1 << 14
SPARE_DESCRIPTORS = 64  # at least, for files, grammars' workers and image hosts


class Connections:
    """A connection is idle unless a whole request of its own is being answered.

    One that never sends a request is closed after `timeout`. When descriptors run short, the one
    that has been idle longest is closed.
    """

    def __init__(self, timeout: float) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * MAX_CONNECTIONS if hard < 0 else min(2 * MAX_CONNECTIONS, hard)
        with suppress(ValueError):  # macOS has a lower ceiling than it states
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        limit = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 0) or wanted
        self._capacity = min(limit - max(limit // 8, SPARE_DESCRIPTORS), MAX_CONNECTIONS)
        self._timeout = timeout
        self._open: dict[asyncio.Transport, asyncio.TimerHandle] = {}
        self._idle: OrderedDict[asyncio.Transport, None] = OrderedDict()  # longest first

    def watching(self, server: web.Server) -> Callable[[], asyncio.Protocol]:
        """A protocol factory for the listening socket."""
        return lambda: _Watched(server(), self)

    def opened(self, transport: asyncio.Transport) -> None:
        if len(self._open) >= self._capacity and self._idle:
            self.closed(oldest := next(iter(self._idle)))
            oldest.abort()
        self._open[transport] = asyncio.get_running_loop().call_later(
            self._timeout, transport.abort
        )
        self._idle[transport] = None

    def closed(self, transport: asyncio.Transport) -> None:
        if timer := self._open.pop(transport, None):
            timer.cancel()
        self._idle.pop(transport, None)

    def began(self, request: web.BaseRequest) -> None:
        if (transport := request.transport) in self._open:
            self._open[transport].cancel()
            self.ended(request)
            request.content.on_eof(lambda: self._idle.pop(transport, None))

    def ended(self, request: web.BaseRequest) -> None:
        if (transport := request.transport) in self._open:
            self._idle[transport] = None
            self._idle.move_to_end(transport)


class _Watched(asyncio.Protocol):
    """aiohttp has no hook for a connection's start and end."""

    def __init__(self, inner: asyncio.Protocol, connections: Connections) -> None:
        self._inner = inner
        self._connections = connections

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._connections.opened(transport)
        self._inner.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.closed(self._transport)
        self._inner.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
