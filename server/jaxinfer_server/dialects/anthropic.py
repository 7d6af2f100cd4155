"""Anthropic's /v1/messages and its count_tokens."""

import hashlib
import time
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from aiohttp import web

from jaxinfer.engine.async_client import OutputStream
from jaxinfer.frontend.chat.formats.hermes import HERMES
from jaxinfer.frontend.request import Output
from jaxinfer_server import wire
from jaxinfer_server.dialects.anthropic_input import as_chat
from jaxinfer_server.dialects.conversation import Block, BlockExchange, Event, new_id, read_chat
from jaxinfer_server.dialects.sampling import Refusals, refuse_unsupported
from jaxinfer_server.dialects.thinking import ThinkingOptions
from jaxinfer_server.dialects.tokenization import chat_tokens
from jaxinfer_server.dialects.turns import packed
from jaxinfer_server.errors import ApiError
from jaxinfer_server.service import Service

PING_SECONDS = 10  # while a stream holds something back
_UNSUPPORTED: Refusals = {"top_logprobs": ((0,), "Use /v1/chat/completions")}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Call(msgspec.Struct):
    max_tokens: Annotated[int, msgspec.Meta(ge=0)]
    stream: bool = False


class MessagesExchange(BlockExchange):
    """A call is held until it is whole, unless a grammar or the client vouches for it.

    `input` can only be an object, so a call whose arguments are not JSON is sent as text.
    """

    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        call = wire.typed(fields, _Call)
        refuse_unsupported(fields, _UNSUPPORTED)
        super().__init__(service, *as_chat(fields, service.processor.tokenizer.escape))
        self.streamed = call.stream
        self._id = new_id("msg_")
        request = self.requests[0]
        self._is_limited_by_context = request.max_tokens < (request.params.max_tokens or 0)
        self._shows_thinking = wire.typed(fields, ThinkingOptions).is_shown
        self._was_asked_for_edits = "context_management" in fields
        self._cached_tokens = 0
        self._last_sent = time.monotonic()

    def delta(self, output: Output) -> bytes:
        if not self.last:
            self._cached_tokens = output.cached_tokens
        return super().delta(output)

    def begun(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message(0)}

    def opened(self, block: Block) -> Iterator[Event]:
        if not self._is_held(block):
            yield _event("start", block, content_block=self._content(block, is_whole=False))

    def extended(self, block: Block, text: str) -> Iterator[Event]:
        if not self._is_held(block) and (block.kind != "reasoning" or self._shows_thinking):
            yield _delta(block, *_DELTAS[block.kind], text)
        elif time.monotonic() - self._last_sent > PING_SECONDS:
            self._last_sent = time.monotonic()
            yield {"type": "ping"}

    def closed(self, block: Block) -> Iterator[Event]:
        content = self._content(block)
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", content["signature"])
        elif self._is_held(block) and content["type"] == "text":
            yield _event("start", block, content_block=content | {"text": ""})
            yield _delta(block, *_DELTAS["text"], content["text"])
        elif self._is_held(block):
            yield _event("start", block, content_block=content | {"input": {}})
            if block.arguments is not None:
                yield _delta(block, *_DELTAS["call"], block.text)
        yield _event("stop", block)

    def closing(self, stream: OutputStream) -> bytes:
        assert self.last
        usage = self._message(stream.completion_tokens)["usage"]
        ending = {"type": "message_delta", "delta": self._ending(self.last), "usage": usage}
        return self.frame([ending | self._edits, {"type": "message_stop"}])

    def failure(self, error: ApiError, path: str) -> bytes:
        return self.frame([error.body(path)])

    def body(self, last: Output, stream: OutputStream) -> dict[str, Any]:
        content = {"content": list(map(self._content, self.blocks))}
        return self._message(stream.completion_tokens) | self._ending(last) | content | self._edits

    @property
    def _edits(self) -> dict[str, Any]:
        return {"context_management": {"applied_edits": []}} if self._was_asked_for_edits else {}

    def _is_held(self, block: Block) -> bool:
        if block.kind != "call":
            return False
        return not (self.requests[0].grammar or self.tools[block.name].kind == "eager")

    def _message(self, output_tokens: int) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {  # clients add up the three counts of input
                "input_tokens": len(self.requests[0].prompt_ids) - self._cached_tokens,
                "cache_read_input_tokens": self._cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": output_tokens,
            },
        }

    def _ending(self, last: Output) -> dict[str, Any]:
        reason, sequence = "end_turn", None
        if last.finish_reason == "length":
            is_full = self._is_limited_by_context and last.stop_reason is None
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif any(call.arguments is not None for call in self.blocks.calls):
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _content(self, block: Block, is_whole: bool = True) -> dict[str, Any]:
        text = block.text
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            signature = ""
            if is_whole:
                is_shown = self._shows_thinking
                signature = hashlib.sha256(text.encode()).hexdigest() if is_shown else packed(text)
            shown = text if self._shows_thinking else ""
            return {"type": "thinking", "thinking": shown, "signature": signature}
        arguments, form = block.arguments, self.blocks.layout.calls
        is_cut = block is self.blocks[-1] and self.last and self.last.finish_reason == "length"
        if form and is_whole and arguments is None and not is_cut:
            if form.notation or self.blocks.layout.hidden or self.blocks.layout.envelope:
                form = HERMES  # the arguments are JSON by now, and no special token is shown
            call = form.head % block.name + text + form.tail
            return {"type": "text", "text": form.marker + form.opener + call + form.closer}
        tool = self.tools[block.name]
        use = {"type": "tool_use", "id": f"toolu_{block.key}", "name": tool.name}
        return use | wire.without_nulls({"input": arguments or {}, "toolset_name": tool.namespace})


def _event(kind: str, block: Block, **fields: Any) -> Event:
    return {"type": f"content_block_{kind}", "index": block.index, **fields}


def _delta(block: Block, kind: str, key: str, text: str) -> Event:
    return _event("delta", block, delta={"type": kind, key: text})


def routes(service: Service) -> list[web.RouteDef]:
    def count(fields: dict[str, Any]) -> web.Response:
        service.model_name(fields.get("model"))
        chat = read_chat(*as_chat(fields, service.processor.tokenizer.escape))
        return wire.json_response({"input_tokens": len(chat_tokens(service.processor, chat))})

    async def count_tokens(request: web.Request) -> web.Response:
        return await service.read(request, count)

    return [web.post("/v1/messages/count_tokens", count_tokens)]
