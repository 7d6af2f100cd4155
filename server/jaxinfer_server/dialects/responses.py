"""/v1/responses, with nothing stored."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from jaxinfer.engine.async_client import OutputStream
from jaxinfer.frontend.chat.scanner import parsed_object
from jaxinfer.frontend.request import Output
from jaxinfer_server import wire
from jaxinfer_server.dialects.conversation import Block, BlockExchange, Event, new_id
from jaxinfer_server.dialects.responses_input import as_chat
from jaxinfer_server.errors import ApiError
from jaxinfer_server.service import Service

_ECHOED = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
}
_PARTS = {"text": "output_text", "reasoning": "reasoning_text"}
_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}


class _Stream(msgspec.Struct):
    stream: bool = False


class ResponsesExchange(BlockExchange):
    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        self.streamed = wire.typed(fields, _Stream).stream
        chat, self._tools = as_chat(fields)
        super().__init__(service, chat)
        params = self.requests[0].params
        self._tokenizer = service.processor.tokenizer
        self._token_ids: list[int] = []
        self._numbers = itertools.count()
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [t for t in fields.get("tools", ()) if not t["type"].startswith("web_search")],
            **{name: fields.get(name, default) for name, default in _ECHOED.items()},
        }

    def delta(self, output: Output) -> bytes:
        self._token_ids += output.token_ids
        return super().delta(output)

    def frame(self, events: list[Event]) -> bytes:
        return super().frame([event | {"sequence_number": next(self._numbers)} for event in events])

    def begun(self) -> Iterator[Event]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response}

    def opened(self, block: Block) -> Iterator[Event]:
        item = self._item(block, "in_progress")
        if block.kind in _PARTS:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind in _PARTS:
            yield _event("content_part.added", block, content_index=0, part=_part(block))

    def extended(self, block: Block, text: str) -> Iterator[Event]:
        if block.kind in _PARTS:
            yield _event(
                f"{_PARTS[block.kind]}.delta", block, content_index=0, delta=text, logprobs=[]
            )
        elif not self._tools[block.name].is_custom:
            yield _event("function_call_arguments.delta", block, delta=text)

    def closed(self, block: Block) -> Iterator[Event]:
        item = self._item(block, self._status(block))
        if block.kind in _PARTS:
            yield _event(
                f"{_PARTS[block.kind]}.done", block, content_index=0, text=block.text, logprobs=[]
            )
            yield _event("content_part.done", block, content_index=0, part=_part(block))
        elif self._tools[block.name].is_custom:
            yield _event("custom_tool_call_input.delta", block, delta=item["input"])
            yield _event("custom_tool_call_input.done", block, input=item["input"])
        else:
            yield _event(
                "function_call_arguments.done", block, name=item["name"], arguments=block.text
            )
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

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
        is_cut = last.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, self._status(block)) for block in self.blocks],
            "usage": {
                "input_tokens": stream.prompt_tokens,
                "input_tokens_details": {"cached_tokens": stream.cached_tokens},
                "output_tokens": stream.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": stream.prompt_tokens + stream.completion_tokens,
            },
        }

    def _reasoning_tokens(self) -> int:
        """Up to and including the closing marker."""
        thinking = self.blocks.layout.thinking
        if not (thinking and self.blocks and self.blocks[0].kind == "reasoning"):
            return 0
        pieces = [self._tokenizer.token_bytes[token] for token in self._token_ids]
        before, marker, _ = b"".join(pieces).partition(thinking.closing.encode())
        starts = itertools.accumulate(map(len, pieces[:-1]), initial=0)
        return sum(start < len(before) + len(marker) for start in starts)

    def _status(self, block: Block) -> str:
        if block.kind == "call":
            return "incomplete" if parsed_object(block.text) is None else "completed"
        is_cut = block is self.blocks[-1] and self.last and self.last.finish_reason == "length"
        return "incomplete" if is_cut else "completed"

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item = {"id": _PREFIXES[block.kind] + block.key, "status": status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        tool = self._tools[block.name]
        item |= wire.without_nulls(
            {"call_id": f"call_{block.key}", "name": tool.name, "namespace": tool.namespace}
        )
        if not tool.is_custom:
            return item | {"type": "function_call", "arguments": block.text}
        text = (parsed_object(block.text) or {}).get("input")
        return item | {
            "type": "custom_tool_call",
            "input": text if isinstance(text, str) else block.text,
        }


def _part(block: Block) -> dict[str, Any]:
    part = {"type": _PARTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _event(kind: str, block: Block, **fields: Any) -> Event:
    place = {"item_id": _PREFIXES[block.kind] + block.key, "output_index": block.index}
    return {"type": f"response.{kind}", **place, **fields}
