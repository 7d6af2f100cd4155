"""The routes by which a trainer pauses the engine, puts it to sleep and gives it new weights."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web

from jaxinfer.engine.client import PauseMode
from jaxinfer.engine.control import EngineControl
from jaxinfer.errors import RequestError
from jaxinfer_server import wire
from jaxinfer_server.errors import ApiError
from jaxinfer_server.service import Service

T = TypeVar("T", bound=msgspec.Struct)
PathText = Annotated[str, msgspec.Meta(max_length=4096, pattern=r"^[^\x00]+$")]


class _Nothing(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Pause(_Nothing):
    mode: PauseMode = "wait"  # not vLLM's `abort`, which loses the open requests
    clear_cache: bool = True


class _Sleep(_Nothing):
    level: int = 1
    mode: PauseMode = "wait"


class _WakeUp(_Nothing):
    tags: list[str] | None = None


class _Reset(_Nothing):
    reset_running_requests: bool = False


class _Update(_Nothing):
    path: PathText
    weight_version: str | int | None = None
    mode: PauseMode = "wait"


def routes(
    service: Service, control: EngineControl, weights_root: Path | None
) -> list[web.RouteDef]:
    def pause(given: _Pause) -> Any:
        control.pause(given.mode, given.clear_cache)
        return {"status": "paused"}

    def resume(_: _Nothing) -> Any:
        control.resume()
        return {"status": "resumed"}

    def sleep(given: _Sleep) -> Any:
        control.sleep(given.level, given.mode)
        return {"status": "sleeping", "level": given.level}

    def wake_up(given: _WakeUp) -> Any:
        control.wake_up(given.tags)
        return {"status": "sleeping" if control.is_sleeping else "awake", "tags": given.tags}

    def reset_prefix_cache(given: _Reset) -> Any:
        control.reset_prefix_cache(given.reset_running_requests)
        return {"success": True}

    def update_weights(given: _Update) -> Any:
        folder = allowed_path(given.path, weights_root, "path")
        return {"weight_version": control.update_weights(folder, given.weight_version, given.mode)}

    def post(path: str, kind: type[T], action: Callable[[T], Any]) -> web.RouteDef:
        async def handle(request: web.Request) -> web.Response:
            given = wire.typed(await _fields(service, request), kind)
            # If the client leaves meanwhile, the action still runs to its end.
            return wire.json_response(await asyncio.to_thread(action, given))

        return web.post(path, handle)

    def state(name: str) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(_: web.Request) -> web.Response:
            return wire.json_response({name: getattr(control, name)})

        return handle

    return [
        post("/pause", _Pause, pause),
        post("/resume", _Nothing, resume),
        post("/sleep", _Sleep, sleep),
        post("/wake_up", _WakeUp, wake_up),
        post("/reset_prefix_cache", _Reset, reset_prefix_cache),
        post("/update_weights", _Update, update_weights),
        web.get("/is_paused", state("is_paused")),
        web.get("/is_sleeping", state("is_sleeping")),
        web.get("/weight_info", state("weight_version")),
    ]


async def _fields(service: Service, request: web.Request) -> dict[str, Any]:
    """From the query, where vLLM has them, and from a JSON body."""
    fields: dict[str, Any] = {name: request.query[name] for name in request.query}
    if "tags" in fields:
        fields["tags"] = request.query.getall("tags")
    return fields | await service.read(request, dict) if request.can_read_body else fields


def allowed_path(path: str, root: Path | None, param: str) -> Path:
    """A relative path starts at `root`. Links are followed first, so none leads out of it."""
    if root is None:
        message = "This server may read no weights. Start it with --allowed-weights-path."
        raise ApiError(403, message, "path_not_allowed", param)
    try:
        folder = (root / path).resolve()
    except (OSError, RuntimeError, UnicodeError):  # a loop of links, for example
        raise RequestError(f"{param} cannot be followed. Give a folder.", param) from None
    if not folder.is_relative_to(root):
        message = f"{param} is outside --allowed-weights-path. Save the weights inside it."
        raise ApiError(403, message, "path_not_allowed", param)
    return folder
