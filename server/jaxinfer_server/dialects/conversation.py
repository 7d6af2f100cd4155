"""What the chat dialects share. Each is translated to the fields of OpenAI's chat."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec

from jaxinfer.engine.async_client import OutputStream
from jaxinfer.frontend.chat.parser import ReplyLayout, ReplyParser
from jaxinfer.frontend.chat.renderer import Chat
from jaxinfer.frontend.chat.scanner import Kind
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.request import Output, Request
from jaxinfer_server import wire
from jaxinfer_server.dialects.response_format import format_param
from jaxinfer_server.dialects.sampling import (
    Refusals,
    priority_of,
    refuse_unsupported,
    sampling_fields,
)
from jaxinfer_server.dialects.thinking import ThinkingOptions
from jaxinfer_server.dialects.toolbox import Toolbox, functions
from jaxinfer_server.service import Exchange, Service

Event = dict[str, Any]
TokenLimit = Annotated[int, msgspec.Meta(ge=1)]

_ONE_PLAIN_REPLY: Refusals = {
    "n": ((1,), "Use /v1/chat/completions"),
    "best_of": ((1,), "Use /v1/chat/completions"),
    "prompt_logprobs": ((), "Use /v1/chat/completions"),
}
# Claude Code starts its system prompt with this line. It differs in every request.
_BILLING_HEADER = "x-anthropic-billing-header:"


class _Conversation(msgspec.Struct):
    messages: list[dict[str, Any]]
    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None


class _Limits(msgspec.Struct):
    max_completion_tokens: TokenLimit | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None  # 0 only fills the cache
    cache_salt: str = ""


def read_chat(fields: dict[str, Any], toolbox: Toolbox | None = None) -> Chat:
    given = wire.typed(fields, _Conversation)
    tool_config = ToolConfig.of(given.tools, given.tool_choice, given.parallel_tool_calls)
    if tool_config and toolbox and toolbox.listed != toolbox.offered:
        listed = ToolConfig.of(functions(toolbox.listed))
        tool_config = replace(tool_config, tools=listed.tools if listed else [])
    opens_turn = given.add_generation_prompt
    return Chat(
        _without_billing_header(given.messages),
        tool_config=tool_config,
        add_generation_prompt=not given.continue_final_message
        if opens_turn is None
        else opens_turn,
        continue_final_message=given.continue_final_message,
        add_special_tokens=given.add_special_tokens,
        variables=wire.typed(fields, ThinkingOptions).variables,
    )


def _without_billing_header(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Proxies carry it into the other dialects, as a part or as the first line of a text."""
    if not messages or messages[0].get("role") not in ("system", "developer"):
        return messages
    content = messages[0].get("content")
    first, *parts = content if isinstance(content, list) and content else [content]
    text = first.get("text") if isinstance(first, dict) else first
    if not (isinstance(text, str) and text.lstrip().startswith(_BILLING_HEADER)):
        return messages
    if rest := text.lstrip().partition("\n")[2].lstrip("\r\n"):
        parts.insert(0, rest)
    return [messages[0] | {"content": parts}, *messages[1:]] if parts else messages[1:]


def chat_request(
    service: Service,
    fields: dict[str, Any],
    logprobs: int | None = None,
    toolbox: Toolbox | None = None,
) -> tuple[Request, ReplyLayout]:
    processor, limits = service.processor, wire.typed(fields, _Limits)
    limited = fields | {
        "max_tokens": limits.max_completion_tokens or limits.max_tokens,
        "thinking_token_budget": wire.typed(fields, ThinkingOptions).budget,
    }
    params = processor.defaults.for_chat(sampling_fields(limited, logprobs))
    request, rendered = processor.chat_request(
        read_chat(fields, toolbox),
        params,
        limits.cache_salt,
        format_param(fields),
        priority_of(fields),
        service.adapter(fields.get("model")),
    )
    return request, rendered.layout


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(slots=True)
class Block:
    """A run of reasoning or text, or a tool call whose `parts` are its arguments."""

    kind: Kind
    index: int
    name: str = ""
    key: str = field(default_factory=lambda: new_id(""))  # for its ids
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def arguments(self) -> dict[str, Any] | None:
        """Of a call, unless it is cut off or is not JSON that can be sent on."""
        try:
            return msgspec.json.decode(self.text, type=dict[str, Any])
        except (msgspec.MsgspecError, RecursionError):
            return None

    @property
    def custom_input(self) -> str:
        """Of a call of a custom tool."""
        text = (self.arguments or {}).get("input")
        return text if isinstance(text, str) else self.text


class Blocks(list[Block]):
    """One reply, parsed as it arrives."""

    def __init__(self, layout: ReplyLayout) -> None:
        self.layout = layout
        self._parser = ReplyParser(layout)

    def feed(self, output: Output) -> Iterator[tuple[Block, str | None]]:
        """Yields (block, None) when a block begins, and (block, text) when it grows."""
        is_cut_off = output.finish_reason == "length" or isinstance(output.stop_reason, str)
        for piece in self._parser.feed(output.text, bool(output.finish_reason), is_cut_off):
            if piece.kind == "call":
                self.append(Block("call", len(self), piece.text))
                yield self[-1], None
                continue
            if piece.kind != "arguments" and (not self or self[-1].kind != piece.kind):
                self.append(Block(piece.kind, len(self)))
                yield self[-1], None
            self[-1].parts.append(piece.text)
            yield self[-1], piece.text

    @property
    def calls(self) -> list[Block]:
        return [block for block in self if block.kind == "call"]

    def ends_in_calls(self, output: Output) -> bool:
        """Whether there are tool calls, and none of them is cut off or malformed."""
        return output.finish_reason == "stop" and {
            call.arguments is None for call in self.calls
        } == {False}


class BlockExchange(Exchange):
    """One reply as a list of blocks, each with events for its start, its deltas and its end."""

    def __init__(
        self,
        service: Service,
        fields: dict[str, Any],
        toolbox: Toolbox,
        logprobs: int | None = None,
    ) -> None:
        """`fields` are those of OpenAI's chat."""
        refuse_unsupported(fields, _ONE_PLAIN_REPLY)
        self.model = service.model_name(fields.get("model"))
        request, layout = chat_request(service, fields, logprobs, toolbox)
        self.tools = toolbox.offered
        self.requests = [request]
        self.blocks = Blocks(layout)
        self.last: Output | None = None

    @abstractmethod
    def begun(self) -> Iterator[Event]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> Iterator[Event]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def body(self, last: Output, stream: OutputStream) -> dict[str, Any]: ...

    def frame(self, events: list[Event]) -> bytes:
        return wire.named_events(events)

    def delta(self, output: Output) -> bytes:
        events = [] if self.last else list(self.begun())
        self.last = output
        for block, text in self.blocks.feed(output):
            if text is None and block.index:
                events += self.closed(self.blocks[block.index - 1])
            events += self.opened(block) if text is None else self.extended(block, text)
        if output.finish_reason and self.blocks:
            events += self.closed(self.blocks[-1])
        return self.frame(events)

    def whole(self, choices: list[Output], stream: OutputStream) -> Any:
        self.delta(choices[0])
        return self.body(choices[0], stream)
