"""What every request passes: its id, CORS, the API key, the wait for the model, and its log line.

An aiohttp application's routes are fixed before it listens, and most of ours exist only once the
model has loaded. So the application has none, and the gate routes.
"""

import asyncio
import hmac
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from aiohttp import web

from jaxinfer.frontend.request_id import on_behalf_of
from jaxinfer_server import cors, wire
from jaxinfer_server.connections import Connections
from jaxinfer_server.errors import ApiError
from jaxinfer_server.http_metrics import HttpMetrics
from jaxinfer_server.options import ServerOptions
from jaxinfer_server.record import CLIENT_LEFT, RECORD, RequestRecord
from jaxinfer_server.tracing import Tracer

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
# A route whose name has one of these prefixes needs no key, never waits, and is not logged.
OPEN_ROUTES = ("health", "metrics", "page")


class Gate:
    def __init__(self, options: ServerOptions) -> None:
        self.connections = Connections(options.client_timeout)
        self.metrics = HttpMetrics()
        endpoint = options.traces_endpoint
        self.tracer = Tracer(endpoint, options.names[0]) if endpoint else None
        self.idle = asyncio.Event()
        self.idle.set()
        self._options = options
        self._keys = [key.encode(errors="surrogateescape") for key in options.api_keys]
        self._open_requests = 0
        self._router = web.UrlDispatcher()
        self._settled = asyncio.Event()  # the model has loaded, or never will
        self._refusal: ApiError | None = None

    def application(self, while_loading: Iterable[web.RouteDef] = ()) -> web.Application:
        @web.middleware
        async def through_gate(request: web.Request, handler: Handler) -> web.StreamResponse:
            record = request[RECORD] = RequestRecord.of(request)
            self.connections.began(request)
            try:
                with on_behalf_of(record.id):
                    return await self._handle(request)
            finally:
                self.connections.ended(request)

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(self._options.cors_policy.response_headers(request.headers))
            if record := request.get(RECORD):
                response.headers["X-Request-Id"] = record.id

        self._router.add_routes(while_loading)
        app = web.Application(middlewares=[through_gate])
        app.on_response_prepare.append(add_headers)
        return app

    @property
    def is_open(self) -> bool:
        return self._settled.is_set() and not self._refusal

    def open(self, routes: Iterable[web.RouteDef]) -> None:
        self._router = web.UrlDispatcher()
        self._router.add_routes(routes)
        self._settled.set()

    def never_open(self, refusal: ApiError) -> None:
        """Requests that wait for the model get this, and so do later ones."""
        self._refusal = refusal
        self._settled.set()

    async def _handle(self, original: web.Request) -> web.StreamResponse:
        request, route = await self._resolve(original)
        if cors.is_preflight(request.method, request.headers):
            handler: Handler = self._preflight
        elif (route.name or "").startswith(OPEN_ROUTES):
            return await self._respond(request, route.handler)
        else:
            handler = partial(self._guarded, original, route)
        record = request[RECORD]
        self._open_requests += 1
        self.idle.clear()
        try:
            response = await self._respond(request, handler)
            await response.prepare(request)
            async with wire.client_deadline(request, self._options.client_timeout):
                await response.write_eof()
            record.status = response.status
            return response
        except ConnectionError:
            return web.Response(status=CLIENT_LEFT)
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                self.idle.set()
            seconds = time.monotonic() - record.started_at
            if self.tracer and request.method == "POST":
                record.trace_id = self.tracer.trace(record, request.headers, seconds)
            self.metrics.count(record, seconds)
            record.log(seconds, self._options.logs_successes)
            # aiohttp keeps a connection's last request, which would keep these in memory.
            record.error = record.tracker = record.params = None

    async def _resolve(self, request: web.Request) -> tuple[web.Request, Any]:
        """Some proxies take the root path off, and some leave it on."""
        match, root = await self._router.resolve(request), self._options.root_path
        if root and match.http_exception and f"{request.path}/".startswith(f"{root}/"):
            rest = request.rel_url.raw_parts[1 + root.count("/") :]
            url = request.rel_url.with_path(f"/{'/'.join(rest)}", encoded=True, keep_query=True)
            request = request.clone(rel_url=url)
            match = await self._router.resolve(request)
        request.match_info.update(match)
        if match.route.resource:
            request[RECORD].route = match.route.resource.canonical
        return request, match.route

    async def _preflight(self, request: web.Request) -> web.StreamResponse:
        if missing := self._options.cors_policy.missing_flag(request.headers):
            message = f"A page on another origin was refused. Allow it with {missing}."
            raise ApiError(403, message, "cors_refused")
        return web.Response(headers=cors.preflight_headers(request.headers))

    async def _guarded(
        self, original: web.Request, route: Any, request: web.Request
    ) -> web.StreamResponse:
        self._check_key(request)
        if not self._settled.is_set():
            if self._open_requests > max(self._options.max_queued_requests, 1):
                message = "Too many requests wait for the model to load. Try again shortly."
                raise ApiError(429, message, "queue_full")
            await self._settled.wait()
            request, route = await self._resolve(original)
        if self._refusal:
            raise ApiError(self._refusal.status, str(self._refusal), self._refusal.code)
        return await route.handler(request)

    def _check_key(self, request: web.Request) -> None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = [
            request.headers.get("X-Api-Key", ""),
            bearer if scheme.lower() == "bearer" else "",
        ]
        if self._keys and not any(
            hmac.compare_digest(candidate.strip().encode(errors="surrogateescape"), key)
            for candidate in offered
            for key in self._keys
        ):
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
            raise ApiError(401, message, "invalid_api_key")

    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except ConnectionError:
            raise
        except Exception as exception:
            error = request[RECORD].error = ApiError.of(exception)
            traceback.clear_frames(exception.__traceback__)  # a cycle in them may hold the body
            if request.writer.output_size:  # a stream has begun, so break it visibly
                if request.transport:
                    request.transport.abort()
                raise ConnectionResetError from None
            return wire.json_response(error.body(request.path), error.status, error.headers)
