"""The routes, and the middleware around them: API keys, errors and the request log."""

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from jaxinfer import __version__
from jaxinfer_server import wire
from jaxinfer_server.connections import Connections
from jaxinfer_server.dialects import EXCHANGES, anthropic, openai, tokenization, triton
from jaxinfer_server.errors import ApiError
from jaxinfer_server.metrics import Metrics
from jaxinfer_server.service import TRACKER, Service

logger = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
CLIENT_LEFT = 499  # nginx's status for it; only ever logged
PAGE = Path(__file__).with_name("page.html")
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


class Gate:
    """Every request passes through here. Health, metrics and the page are open and unlogged."""

    def __init__(self, api_keys: list[str], client_timeout: float) -> None:
        self.connections = Connections(client_timeout)
        self.idle = asyncio.Event()
        self.idle.set()
        self._open_requests = 0
        self._keys = [key.encode(errors="surrogateescape") for key in api_keys]
        self._client_timeout = client_timeout

    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        route = request.match_info.route
        if (route.name or "").startswith(("health", "metrics", "page")):
            return await self._respond(request, handler)
        started, status = time.monotonic(), CLIENT_LEFT
        self._open_requests += 1
        self.idle.clear()
        try:
            response = await self._respond(request, partial(self._guarded, handler))
            await response.prepare(request)
            async with wire.client_deadline(request, self._client_timeout):
                await response.write_eof()
            status = response.status
            return response
        except ConnectionError:
            return web.Response(status=CLIENT_LEFT)
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                self.idle.set()
            # The route's pattern, because a path or a query may hold anything.
            path = route.resource.canonical if route.resource else "(unknown route)"
            summary = f" {request[TRACKER].summary}" if TRACKER in request else ""
            seconds = time.monotonic() - started
            logger.info("%s %s %d%s total=%.3fs", request.method, path, status, summary, seconds)

    async def _guarded(self, handler: Handler, request: web.Request) -> web.StreamResponse:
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
        return await handler(request)

    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except ConnectionError:
            raise
        except Exception as exception:
            error = ApiError.of(exception)
            traceback.clear_frames(exception.__traceback__)  # a cycle in them may hold the body
            if request.writer.output_size:  # a stream has begun, so break it visibly
                if request.transport:
                    request.transport.abort()
                raise ConnectionResetError from None
            return wire.json_response(error.body(request.path), error.status, error.headers)


def create_app(
    service: Service, metrics: Metrics, gate: Gate, more: Iterable[web.RouteDef] = ()
) -> web.Application:
    @web.middleware
    async def through_gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        gate.connections.began(request)
        try:
            return await gate.handle(request, handler)
        finally:
            gate.connections.ended(request)

    async def generate(request: web.Request) -> web.StreamResponse:
        return await service.answer(request, partial(EXCHANGES[request.path], service))

    async def page(_: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": PAGE_POLICY}
        return web.Response(text=PAGE.read_text("utf-8"), content_type="text/html", headers=headers)

    async def health(request: web.Request) -> web.Response:
        if refusal := service.admission.refusal:
            return wire.json_response(refusal.body(request.path), refusal.status)
        return web.Response()

    async def version(_: web.Request) -> web.Response:
        return wire.json_response({"version": __version__})

    async def prometheus(_: web.Request) -> web.Response:
        return web.Response(body=metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application(middlewares=[through_gate])
    app.add_routes(
        [
            *(web.post(path, generate) for path in EXCHANGES),
            web.get("/", page, name="page"),
            web.get("/health", health, name="health"),
            web.route("*", "/ping", health, name="health-ping"),
            web.get("/metrics", prometheus, name="metrics"),
            web.get("/version", version),
            *anthropic.routes(service),
            *openai.routes(service),
            *tokenization.routes(service),
            *triton.routes(service),
            *more,
        ]
    )
    return app
