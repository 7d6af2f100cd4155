"""vLLM's routes for loading and unloading LoRA adapters while the server runs."""

import asyncio
from pathlib import Path
from typing import Annotated

import msgspec
from aiohttp import web

from jaxinfer.errors import RequestError
from jaxinfer_server import wire
from jaxinfer_server.control_routes import PathText, allowed_path
from jaxinfer_server.errors import ApiError
from jaxinfer_server.service import Service


class _Unload(msgspec.Struct):
    lora_name: Annotated[str, msgspec.Meta(min_length=1)]


class _Load(_Unload):
    lora_path: PathText
    load_inplace: bool = False


def routes(service: Service, is_allowed: bool, root: Path | None) -> list[web.RouteDef]:
    """With a `root`, only the folders inside it are read."""
    adapters, one_at_a_time = service.processor.adapters, asyncio.Lock()

    async def fields(request: web.Request) -> dict[str, object]:
        if not is_allowed:
            raise ApiError(
                404,
                "This server's adapters are fixed. Start it with --enable-lora and "
                "--allow-runtime-lora-updating.",
            )
        return await service.read(request, dict)

    async def add(given: _Load) -> None:
        name, path = given.lora_name, given.lora_path
        async with one_at_a_time:
            if name in service.names:
                raise RequestError("lora_name is the model's own name. Use another.", "lora_name")
            if adapters.find(name) and not given.load_inplace:
                message = f"The adapter {name} is loaded. Unload it first, or set load_inplace."
                raise RequestError(message, "lora_name")
            path = str(allowed_path(path, root, "lora_path")) if root else path
            await asyncio.to_thread(adapters.load, name, name, path, is_pinned=True)

    async def load(request: web.Request) -> web.Response:
        given = wire.typed(await fields(request), _Load)
        await asyncio.shield(add(given))  # if the client leaves, the next still waits its turn
        return web.Response(text=f"Success: the adapter {given.lora_name} is loaded.")

    async def unload(request: web.Request) -> web.Response:
        name = wire.typed(await fields(request), _Unload).lora_name
        if not adapters.unload(name):
            message = f"No adapter is named {name!r:.200}. /v1/models lists them."
            raise ApiError(404, message, "model_not_found", "lora_name")
        return web.Response(text=f"Success: the adapter {name} is unloaded.")

    return [web.post("/v1/load_lora_adapter", load), web.post("/v1/unload_lora_adapter", unload)]
