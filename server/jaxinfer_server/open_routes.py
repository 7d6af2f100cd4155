"""The routes that need no model and no key: the page, the probes and the metrics."""

from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from jaxinfer_convert import progress
from jaxinfer_server import wire
from jaxinfer_server.errors import ApiError

PAGE = Path(__file__).with_name("page.html")
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)

Probe = Callable[[], ApiError | None]  # what is wrong, if anything


def routes(ready: Probe, live: Probe, render_metrics: Callable[[], bytes]) -> list[web.RouteDef]:
    async def page(_: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": PAGE_POLICY}
        return web.Response(text=PAGE.read_text("utf-8"), content_type="text/html", headers=headers)

    async def prometheus(_: web.Request) -> web.Response:
        return web.Response(body=render_metrics(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return [
        web.get("/", page, name="page"),
        web.get("/metrics", prometheus, name="metrics"),
        _probe("GET", "/health", ready, "readiness"),
        _probe("*", "/ping", ready, "ping"),
        _probe("GET", "/health/live", live, "liveness"),
    ]


def while_loading(render_metrics: Callable[[], bytes]) -> list[web.RouteDef]:
    def loading() -> ApiError:
        return ApiError(
            503, f"The model is loading: {progress.current() or 'Preparing'}.", "loading"
        )

    return [
        *routes(loading, lambda: None, render_metrics),
        _probe("GET", "/v2/health/live", lambda: None, "triton-live"),
        _probe("GET", "/v2/health/ready", loading, "triton-ready"),
        _probe("GET", "/v2/models/{model:.+}/ready", loading, "triton-model"),
    ]


def _probe(method: str, path: str, probe: Probe, name: str) -> web.RouteDef:
    async def handle(request: web.Request) -> web.Response:
        if error := probe():
            return wire.json_response(error.body(request.path), error.status)
        return web.Response()

    return web.route(method, path, handle, name=f"health-{name}")
