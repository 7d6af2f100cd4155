"""Stored responses: references to them in a request, and the routes that read or delete them.

A response is kept under its id, each of its output items under theirs, and its turn under a key of
its own. A turn holds only its new items and names the one before, so a conversation is kept once.
"""

from typing import Any

import msgspec
from aiohttp import web

from jaxinfer.errors import RequestError
from jaxinfer_server import wire
from jaxinfer_server.errors import ApiError
from jaxinfer_server.response_store import ResponseStore
from jaxinfer_server.service import Service


class _Request(msgspec.Struct):
    input: str | list[dict[str, Any]] | None = None
    previous_response_id: str = ""
    store: bool = True


class _Turn(msgspec.Struct):
    previous: str
    input: msgspec.Raw
    output: msgspec.Raw


class ResponseState:
    """One request's use of the store. `items` is its whole conversation."""

    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        given = wire.typed(fields, _Request)
        self.is_stored = given.store
        self.previous = given.previous_response_id
        self._store = service.responses
        self._limit = self._room = service.max_body_bytes
        if not (given.input or given.input == "" or self.previous):
            raise RequestError("input must be a text, or hold at least one item.", "input")
        own = given.input
        listed = [{"role": "user", "content": own}] if isinstance(own, str) else own or []
        new = list(map(self._resolved, listed))
        self.items = self._earlier() + new
        self._new = msgspec.Raw(msgspec.json.encode(new if self.is_stored else []))

    def keep(self, response: dict[str, Any]) -> None:
        if not self.is_stored:
            return
        items = list(map(_without_logprobs, response["output"]))
        output = msgspec.Raw(msgspec.json.encode(items))
        values = {
            f"response/{response['id']}": response,
            **{f"item/{item['id']}": item for item in items},
            f"turn/{response['id']}": _Turn(self.previous, self._new, output),
        }
        self._store.put({key: msgspec.json.encode(value) for key, value in values.items()})

    def _resolved(self, item: dict[str, Any]) -> dict[str, Any]:
        kind = item.get("type") or ("message" if item.get("role") else "item_reference")
        if kind != "item_reference":
            return item
        if not isinstance(item.get("id"), str):
            raise RequestError("Each item of input needs a role, a type or an id.", "input")
        return msgspec.json.decode(self._load("item", item["id"], "input"))

    def _earlier(self) -> list[dict[str, Any]]:
        runs, identifier = [], self.previous
        while identifier:
            data = self._load("turn", identifier, "previous_response_id")
            turn = msgspec.json.decode(data, type=_Turn)
            runs += [turn.output, turn.input]
            identifier = turn.previous
        # Parsed as one body, so that a body's limits hold for the whole conversation.
        parsed = wire.parse_object(msgspec.json.encode({"runs": runs[::-1]}))
        return [item for run in parsed["runs"] for item in run]

    def _load(self, kind: str, identifier: str, param: str) -> bytes:
        data = _stored(self._store, kind, identifier, param)
        self._room -= len(data)
        if self._room < 0:
            raise RequestError(
                f"The stored items that this request refers to exceed {self._limit >> 20} MiB. "
                "Start a new conversation, or refer to fewer.",
                param,
                "context_length_exceeded",
            )
        return data


def _without_logprobs(item: dict[str, Any]) -> dict[str, Any]:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def _stored(store: ResponseStore, kind: str, identifier: str, param: str | None = None) -> bytes:
    if (data := store.get(f"{kind}/{identifier}")) is not None:
        return data
    raise ApiError(
        404,
        f"The {'item' if kind == 'item' else 'response'} {identifier!r:.100} was not found in "
        "this server's store. It has left the store, which is in memory and keeps the most "
        "recently used, or it was deleted or never stored here. Send the whole conversation as "
        "input.",
        "previous_response_not_found" if kind == "turn" else "not_found",
        param,
    )


def routes(service: Service) -> list[web.RouteDef]:
    store = service.responses

    async def retrieve(request: web.Request) -> web.Response:
        if request.query.get("stream", "false").lower() != "false":
            raise RequestError("A stored response cannot be streamed. Leave stream out.", "stream")
        body = _stored(store, "response", request.match_info["id"])
        return web.Response(body=body, content_type="application/json")

    async def delete(request: web.Request) -> web.Response:
        identifier = request.match_info["id"]
        turn = store.get(f"turn/{identifier}")  # which outlasts its response while it is in use
        if turn is None:
            items = msgspec.json.decode(_stored(store, "response", identifier))["output"]
        else:
            items = msgspec.json.decode(msgspec.json.decode(turn, type=_Turn).output)
        for item in items:
            store.delete(f"item/{item['id']}")
        store.delete(f"response/{identifier}")
        store.delete(f"turn/{identifier}")
        return wire.json_response({"id": identifier, "object": "response", "deleted": True})

    return [web.get("/v1/responses/{id}", retrieve), web.delete("/v1/responses/{id}", delete)]
