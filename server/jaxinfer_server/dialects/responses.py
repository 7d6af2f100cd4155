"""/v1/responses."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from jaxinfer.engine.async_client import OutputStream
from jaxinfer.frontend.request import Output
from jaxinfer_server import wire
from jaxinfer_server.dialects.conversation import Block, BlockExchange, Event, new_id
from jaxinfer_server.dialects.openai import TopLogprobs, logprob_entry, token_labeller
from jaxinfer_server.dialects.reply_tokens import ReplyTokens
from jaxinfer_server.dialects.responses_input import as_chat
from jaxinfer_server.dialects.responses_state import ResponseState
from jaxinfer_server.dialects.responses_tools import Definition, typed_call
from jaxinfer_server.dialects.turns import packed
from jaxinfer_server.errors import ApiError
from jaxinfer_server.service import Service

_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "tool_choice": "auto",
}
_PARTS = {"text": "output_text", "reasoning": "reasoning_text"}
_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}


class _Options(msgspec.Struct):
    stream: bool = False
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    return_tokens_as_token_ids: bool = False


class ResponsesExchange(BlockExchange):
    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        options = wire.typed(fields, _Options)
        self.streamed = options.stream
        self._tokenizer = tokenizer = service.processor.tokenizer
        self._label = token_labeller(tokenizer, options.return_tokens_as_token_ids)
        self._state = state = ResponseState(service, fields)
        chat, toolbox = as_chat(fields | {"input": state.items}, tokenizer.escape)
        is_scored = options.top_logprobs or "message.output_text.logprobs" in options.include
        super().__init__(service, chat, toolbox, options.top_logprobs if is_scored else None)
        state.items.clear()  # they may be large, and the reply may take long
        params = self.requests[0].params
        self._tokens = ReplyTokens(tokenizer, self.requests[0])
        self._logprobs: defaultdict[int, list[Any]] = defaultdict(list)  # by block
        self._packs_reasoning = "reasoning.encrypted_content" in options.include
        self._numbers = itertools.count()
        self._response: dict[str, Any] = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "previous_response_id": state.previous or None,
            "store": state.is_stored,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": options.top_logprobs,
            **{name: wire.encoded(value) for name, value in _echoed(fields).items()},
        }

    def delta(self, output: Output) -> bytes:
        self._tokens.add(output)
        return super().delta(output)

    def frame(self, events: list[Event]) -> bytes:
        return super().frame([event | {"sequence_number": next(self._numbers)} for event in events])

    def begun(self) -> Iterator[Event]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response}

    def opened(self, block: Block) -> Iterator[Event]:
        if (thinking := self.blocks.layout.thinking) and thinking.header_end:
            self._tokens.skip(thinking.header_end)
        if self._kind(block) not in (*_PARTS, "function", "custom"):
            return  # a built-in tool's item cannot be shown in part
        item = self._item(block, "in_progress")
        if block.kind in _PARTS:
            item["content"] = []
        yield _item_event("added", block, item)
        if block.kind in _PARTS:
            yield _event("content_part.added", block, content_index=0, part=self._part(block))

    def extended(self, block: Block, text: str) -> Iterator[Event]:
        scores = self._tokens.take(text) if self.requests[0].params.logprobs is not None else []
        if block.kind == "text":
            entries = [wire.encoded(logprob_entry(s, self._tokenizer, self._label)) for s in scores]
            self._logprobs[block.index] += entries
            yield _event("output_text.delta", block, content_index=0, delta=text, logprobs=entries)
        elif block.kind == "reasoning":
            yield _event("reasoning_text.delta", block, content_index=0, delta=text)
        elif self._kind(block) == "function":
            yield _event("function_call_arguments.delta", block, delta=text)

    def closed(self, block: Block) -> Iterator[Event]:
        item, layout = self._item(block, self._status(block)), self.blocks.layout
        if block.kind == "reasoning" and layout.thinking:
            self._tokens.skip(layout.thinking.closing)
        elif block.kind == "call" and layout.calls:
            self._tokens.skip(layout.calls.closer.strip())
        match self._kind(block):
            case "text" | "reasoning":
                part = self._part(block)
                scores = {"logprobs": part["logprobs"]} if block.kind == "text" else {}
                done = f"{part['type']}.done"
                yield _event(done, block, content_index=0, text=block.text, **scores)
                yield _event("content_part.done", block, content_index=0, part=part)
            case "custom":
                yield _event("custom_tool_call_input.delta", block, delta=item["input"])
                yield _event("custom_tool_call_input.done", block, input=item["input"])
            case "function":
                yield _event(
                    "function_call_arguments.done", block, name=item["name"], arguments=block.text
                )
            case _:
                yield _item_event("added", block, item | {"status": "in_progress"})
        yield _item_event("done", block, item)

    def closing(self, stream: OutputStream) -> bytes:
        assert self.last
        body = self.body(self.last, stream)
        return self.frame([{"type": f"response.{body['status']}", "response": body}])

    def failure(self, error: ApiError, path: str) -> bytes:
        """Codex reads `response.failed`, and OpenAI's SDK raises only on an `error` key."""
        problem = {"code": "server_error", "message": str(error)}
        failed = self._response | {"status": "failed", "error": problem}
        events = [
            {"type": "response.failed", "response": failed},
            {"type": "error", **problem, **error.body(path)},
        ]
        return self.frame([*(() if self.last else self.begun()), *events])

    def body(self, last: Output, stream: OutputStream) -> dict[str, Any]:
        is_cut = last.finish_reason == "length" and self.requests[0].max_tokens > 0
        response = self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, self._status(block)) for block in self.blocks],
            "usage": {
                "input_tokens": stream.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": stream.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": stream.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": stream.prompt_tokens + stream.completion_tokens,
            },
        }
        self._state.keep(response)
        return response

    def _reasoning_tokens(self) -> int:
        thinking = self.blocks.layout.thinking
        if not (thinking and self.blocks and self.blocks[0].kind == "reasoning"):
            return 0
        return self._tokens.count_through(thinking.closing)

    def _kind(self, block: Block) -> str:
        return self.tools[block.name].kind if block.kind == "call" else block.kind

    def _status(self, block: Block) -> str:
        if block.kind == "call":
            return "incomplete" if block.arguments is None else "completed"
        is_cut = block is self.blocks[-1] and self.last and self.last.finish_reason == "length"
        return "incomplete" if is_cut else "completed"

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {"id": _PREFIXES[block.kind] + block.key, "status": status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind == "reasoning":
            if self._packs_reasoning and block.parts:
                item["encrypted_content"] = packed(block.text)
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        tool = self.tools[block.name]
        item["call_id"] = f"call_{block.key}"
        named = item | wire.without_nulls({"name": tool.name, "namespace": tool.namespace})
        if tool.kind == "custom":
            return named | {"type": "custom_tool_call", "input": block.custom_input}
        if tool.kind != "function":
            if typed := typed_call(tool, block.arguments):
                return item | typed
            named["status"] = "incomplete"  # and only a function's call can show what was written
        return named | {"type": "function_call", "arguments": block.text}

    def _part(self, block: Block) -> dict[str, Any]:
        part: dict[str, Any] = {"type": _PARTS[block.kind], "text": block.text}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": list(self._logprobs[block.index])}
        return part


def _echoed(fields: dict[str, Any]) -> dict[str, Any]:
    """The request's settings, less its hosted tools, with what OpenAI's types require."""
    text = {"format": {"type": "text"}} | wire.without_nulls(fields.get("text", {}))
    if text["format"].get("type") == "json_schema":
        text["format"] = {"name": "response"} | text["format"]
    tools = [
        {"description": ""} | tool if tool["type"] == "namespace" else tool
        for tool in fields.get("tools", ())
        if not wire.typed(tool, Definition).is_hosted
    ]
    settings = {name: fields.get(name, default) for name, default in _ECHOED.items()}
    return settings | {"text": text, "tools": tools}


def _item_event(kind: str, block: Block, item: dict[str, Any]) -> Event:
    return {"type": f"response.output_item.{kind}", "output_index": block.index, "item": item}


def _event(kind: str, block: Block, **fields: Any) -> Event:
    place = {"item_id": _PREFIXES[block.kind] + block.key, "output_index": block.index}
    return {"type": f"response.{kind}", **place, **fields}
