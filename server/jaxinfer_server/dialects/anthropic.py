"""Anthropic's /v1/messages and its count_tokens."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from aiohttp import web

from jaxinfer.engine.async_client import OutputStream
from jaxinfer.errors import RequestError
from jaxinfer.frontend.chat.scanner import parsed_object
from jaxinfer.frontend.request import Output
from jaxinfer_server import wire
from jaxinfer_server.dialects.conversation import Block, BlockExchange, Event, TokenLimit, new_id
from jaxinfer_server.dialects.sampling import Refusals, refuse_unsupported
from jaxinfer_server.dialects.tokenization import prompt_tokens
from jaxinfer_server.errors import ApiError
from jaxinfer_server.service import Service

_UNSUPPORTED: Refusals = {
    "mcp_servers": (([],), "Offer their tools as tools"),
    "container": ((), "Run code in a tool of your own"),
}


class _Source(msgspec.Struct):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class _Block(msgspec.Struct):
    type: Literal["text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"]
    text: str = ""
    thinking: str = ""
    source: _Source | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    name: str
    type: Literal["custom"] | None = None  # the others run on Anthropic's servers
    input_schema: dict[str, Any] | None = None
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: str


class _OutputConfig(msgspec.Struct):
    format: dict[str, Any] | None = None
    effort: str | None = None


class _Conversation(msgspec.Struct):
    messages: list[_Message]
    system: str | list[_Block] = ""
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: dict[str, Any] | None = None
    stop_sequences: list[str] = []
    chat_template_kwargs: dict[str, Any] = {}


class _Call(msgspec.Struct):
    max_tokens: TokenLimit
    stream: bool = False


def _as_chat(fields: dict[str, Any]) -> dict[str, Any]:
    refuse_unsupported(fields, _UNSUPPORTED)
    given = wire.typed(fields, _Conversation)
    if not given.messages:
        raise RequestError("messages must hold at least one message.", "messages")
    messages = ([_Message("system", given.system)] if given.system else []) + given.messages
    turns = [turn for message in messages for turn in _turns(message)]
    functions = [
        {
            "name": t.name,
            "description": t.description,
            "parameters": t.input_schema,
            "strict": t.strict,
        }
        for t in given.tools
    ]
    choice, variables = given.tool_choice, {}
    if given.thinking:
        variables["enable_thinking"] = given.thinking.type != "disabled"
    return fields | wire.without_nulls(
        {
            "messages": turns,
            "continue_final_message": turns[-1]["role"] == "assistant"
            and "tool_calls" not in turns[-1],
            "tools": [{"function": function} for function in functions],
            "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "stop": given.stop_sequences or None,
            "response_format": given.output_config.format or given.output_format,
            "reasoning_effort": given.output_config.effort,
            "chat_template_kwargs": variables | given.chat_template_kwargs,
        }
    )


def _turns(message: _Message) -> Iterator[dict[str, Any]]:
    """Tool results become turns of their own, before the rest of their message."""
    turn: dict[str, Any] = {"role": message.role, "content": _parts(message.content)}
    blocks = message.content if isinstance(message.content, list) else []
    results = [block for block in blocks if block.type == "tool_result"]
    for block in results:
        content = (["Error:"] if block.is_error else []) + _parts(block.content or "")
        yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
    for block in blocks:
        if block.type == "tool_use":
            call = {"name": block.name, "arguments": block.input}
            turn.setdefault("tool_calls", []).append(
                {"id": block.id, "type": "function", "function": call}
            )
        elif block.type == "thinking":
            turn["reasoning"] = turn.get("reasoning", "") + block.thinking
    if turn["content"] or not results:
        yield turn


def _parts(content: str | list[_Block]) -> list[Any]:
    if isinstance(content, str):
        return [content]
    parts: list[Any] = []
    for block in content:
        if block.type == "text":
            parts.append(block.text)
        elif block.type == "image":
            source = block.source
            url = source and (source.url if source.type == "url" else f"data:;base64,{source.data}")
            parts.append({"type": "image_url", "image_url": url})
    return parts


class MessagesExchange(BlockExchange):
    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        self.streamed = wire.typed(fields, _Call).stream
        super().__init__(service, _as_chat(fields))
        self._id = new_id("msg_")

    def begun(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message(0)}

    def opened(self, block: Block) -> Iterator[Event]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def extended(self, block: Block, text: str) -> Iterator[Event]:
        kind, key = {
            "text": ("text_delta", "text"),
            "reasoning": ("thinking_delta", "thinking"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        yield {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, key: text},
        }

    def closed(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self, stream: OutputStream) -> bytes:
        assert self.last
        usage = self._message(stream.completion_tokens)["usage"]
        ending = {"type": "message_delta", "delta": self._ending(self.last), "usage": usage}
        return self.frame([ending, {"type": "message_stop"}])

    def failure(self, error: ApiError, path: str) -> bytes:
        return self.frame([error.body(path)])

    def body(self, last: Output, stream: OutputStream) -> dict[str, Any]:
        content = list(map(_content, self.blocks))
        return self._message(stream.completion_tokens) | self._ending(last) | {"content": content}

    def _message(self, output_tokens: int) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": len(self.requests[0].prompt_ids),
                "output_tokens": output_tokens,
            },
        }

    def _ending(self, last: Output) -> dict[str, Any]:
        if last.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self.blocks.ends_in_calls(last):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        if self.blocks.calls:  # `input` has no way to show it
            message = "The model's tool call is not JSON. Try again, or set `strict` on the tool."
            raise ApiError(500, message, "malformed_tool_call")
        return {"stop_reason": "end_turn", "stop_sequence": None}


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "call":
        arguments = parsed_object(block.text) or {}
        return {
            "type": "tool_use",
            "id": f"toolu_{block.key}",
            "name": block.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def routes(service: Service) -> list[web.RouteDef]:
    def count(fields: dict[str, Any]) -> web.Response:
        service.model_name(fields.get("model"))
        return wire.json_response(
            {"input_tokens": len(prompt_tokens(service.processor, _as_chat(fields)))}
        )

    async def count_tokens(request: web.Request) -> web.Response:
        return await service.read(request, count)

    return [web.post("/v1/messages/count_tokens", count_tokens)]
