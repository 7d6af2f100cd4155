"""A request of Anthropic's Messages API, as the fields of a chat."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer_server import wire
from jaxinfer_server.dialects.anthropic_tools import Definition, tools_of
from jaxinfer_server.dialects.sampling import Refusals, refuse_unsupported
from jaxinfer_server.dialects.toolbox import Toolbox, full_name
from jaxinfer_server.dialects.turns import (
    NO_FILES,
    ONLY_TEXT,
    Turns,
    as_text,
    refusal,
    tagged,
    unpacked,
)

_UNSUPPORTED: Refusals = {
    "mcp_servers": (([],), "Offer their tools as tools"),
    "container": ((), "Run code in a tool of your own"),
    "compaction": ((), "Ask for a summary in a message"),
    "thread": ((), "Send the whole conversation as messages"),
}
_CALLS = "tool_use", "server_tool_use", "mcp_tool_use"
# Anthropic does not render a fallback either, and only it can decrypt redacted thinking.
_UNRENDERED = "fallback", "redacted_thinking", "compaction"


class _Source(msgspec.Struct):
    type: Literal["base64", "url", "file", "text", "content"]
    data: str = ""
    url: str = ""
    content: "str | list[_Block]" = ""


class _ToolChange(msgspec.Struct):
    type: str
    name: str = ""
    definition: Definition | None = None


class _Block(msgspec.Struct):
    """The fields of every type of block."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    source: str | _Source | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    toolset_name: str | None = None
    server_name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None  # text, blocks, or a hosted tool's own record
    is_error: bool | None = None
    status: str | None = None
    tool_name: str | None = None
    tool: _ToolChange | None = None
    tool_changes: "list[_Block] | None" = None
    tabs: Any = None
    state_changes: Any = None
    mcp_server_name: str | None = None
    tools: Any = None


class _OutputConfig(msgspec.Struct):
    format: dict[str, Any] | None = None
    effort: str | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] = []
    clear_at: str | None = None
    output_config: _OutputConfig | None = None

    @property
    def blocks(self) -> list[_Block]:
        return _blocks(self.content)


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Request(msgspec.Struct):
    messages: list[_Message]
    system: str | list[_Block] = ""
    tools: list[Definition] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: dict[str, Any] | None = None
    stop_sequences: list[str] = []


def as_chat(fields: dict[str, Any], escape: Callable[[str], str]) -> tuple[dict[str, Any], Toolbox]:
    refuse_unsupported(fields, _UNSUPPORTED)
    given = wire.typed(fields, _Request)
    toolbox = Toolbox(escape)
    toolbox.declare(
        (tool for definition in given.tools for tool in tools_of(definition, toolbox)),
        may_defer=not any(tool.family.startswith("tool_search") for tool in given.tools),
    )
    turns = _History(toolbox).read(given.system, given.messages)
    if not (given.messages and turns):
        raise RequestError("messages must hold at least one message.", "messages")
    choice: Any = {"any": "required"}.get(given.tool_choice.type, given.tool_choice.type)
    if choice == "tool":
        choice = toolbox.chosen(given.tool_choice.name or "")
    configs = [given.output_config, *(message.output_config for message in given.messages)]
    efforts = [config.effort for config in configs if config and config.effort]
    chat = {
        "messages": turns,
        "continue_final_message": turns[-1]["role"] == "assistant"
        and "tool_calls" not in turns[-1],
        **toolbox.fields(choice),
        "parallel_tool_calls": not given.tool_choice.disable_parallel_tool_use,
        "stop": given.stop_sequences or None,
        "response_format": given.output_config.format or given.output_format,
        "reasoning_effort": efforts[-1] if efforts else None,
    }
    return fields | wire.without_nulls(chat), toolbox


class _History:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._turns = Turns()

    def read(self, system: str | list[_Block], messages: list[_Message]) -> list[dict[str, Any]]:
        if system:
            self._turns.say("system", self._parts(_blocks(system), "system"))
        preamble = len(self._turns)
        last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
        for index, message in enumerate(messages):
            blocks, place = message.blocks, f"messages[{index}].content"
            if message.clear_at == "next_user_message" and index < last_user:
                blocks = [block for block in blocks if block.type != "text"]
            for at, block in reversed(list(enumerate(blocks))):
                if block.type == "compaction" and block.content:  # it replaces all before it
                    del self._turns[preamble:]
                    self._turns.say("user", [as_text(block.content)])
                    self._turns.announce("\n".join(map(self._change, block.tool_changes or ())))
                    blocks = blocks[at + 1 :]
                    break
            self._message(message.role, blocks, place)
        return self._turns.messages()

    def _message(self, role: str, blocks: list[_Block], place: str) -> None:
        """A user's results come before the rest of the message. A reply keeps its order."""
        turns, parts, changes = self._turns, [], []
        for index, block in enumerate(blocks):
            where = f"{place}[{index}]"
            if block.type.endswith("tool_result"):
                turns.result(block.tool_use_id, self._result(block, where))
            elif block.type in _CALLS:
                name = full_name(block.toolset_name or block.server_name, block.name or "")
                turns.call(block.id, name, block.input)
            elif block.type == "thinking":
                turns.think(block.thinking or unpacked(block.signature))
            elif block.type in ("tool_addition", "tool_removal"):
                changes.append(self._change(block))
            elif block.type in _UNRENDERED:
                continue
            elif role == "assistant":
                turns.say(role, self._part(block, where))
            else:
                parts += self._part(block, where)
        if parts or (role == "user" and not blocks):
            turns.say(role, parts)
        turns.announce("\n".join(filter(None, changes)))

    def _change(self, block: _Block) -> str:
        toolbox, change = self._toolbox, block.tool or _ToolChange("tool_reference")
        if change.type.startswith("mcp_"):
            toolbox.leave_out("mcp_toolset")
            return ""
        is_early, named = not self._turns.has_reply, toolbox.find(change.name)
        if block.type == "tool_removal":
            return toolbox.remove(named, is_early)
        if change.definition:
            return toolbox.add(tools_of(change.definition, toolbox), is_early)
        if not (named or change.name in toolbox.hosted):
            problem = f"adds the tool {change.name!r:.140}, which is not in tools. Declare it there"
            raise refusal("messages", problem)
        return toolbox.add(named, is_early)

    def _result(self, block: _Block, place: str) -> list[Any]:
        status = "failed" if block.is_error else block.status
        heading = {"failed": ["Error:"], "running": ["Still running:"]}.get(status or "", [])
        match block.content:
            case {"tool_references": list(content)}:
                pass
            case {"type": "web_fetch_result", "url": url, "content": document}:
                heading, content = [as_text(url)], [document]
            case content if block.type not in ("tool_result", "mcp_tool_result"):
                return [as_text(_readable(content))]
        return heading + self._parts(_nested(content, place), f"{place}.content")

    def _parts(self, blocks: list[_Block], place: str) -> list[Any]:
        return [part for i, b in enumerate(blocks) for part in self._part(b, f"{place}[{i}]")]

    def _part(self, block: _Block, place: str) -> list[Any]:
        about = {"title": block.title, "context": block.context}
        match block.type, block.source:
            case "text", _:
                return [block.text or ""]
            case ("container_upload", _) | (_, _Source(type="file")):
                raise refusal(place, NO_FILES)
            case "image", _Source(type="url" | "base64") as source:
                url = source.url if source.type == "url" else f"data:;base64,{source.data}"
                return [{"type": "image_url", "image_url": url}]
            case "document", _Source(type="text") as source:
                return tagged("document", about, [source.data])
            case "document", _Source(type="content") as source:
                return tagged("document", about, self._parts(_blocks(source.content), place))
            case "document", _Source():
                raise refusal(place, ONLY_TEXT)
            case "search_result", str(origin):
                parts = self._parts(_nested(block.content, place), place)
                return tagged("search_result", about | {"source": origin}, parts)
            case "tool_reference", _:
                tools = self._toolbox.find(block.tool_name or "")
                return [self._toolbox.add(tools) or f"{block.tool_name} is no longer available."]
            case "browser_state", _:
                return [as_text(_readable({"tabs": block.tabs, "changes": block.state_changes}))]
            case "mcp_tool_listing", _:
                return tagged(
                    "mcp_tools", {"server": block.mcp_server_name}, [as_text(block.tools)]
                )
        problem = f"has the type {block.type!r:.40}, which is unknown there or lacks its source"
        raise refusal(place, f"{problem}. Send it as text")


def _blocks(content: str | list[_Block]) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content


def _nested(content: Any, place: str) -> list[_Block]:
    try:
        return _blocks(msgspec.convert(content or "", str | list[_Block]))
    except msgspec.ValidationError as error:
        raise refusal(place, f"has content that is neither text nor blocks: {error}") from None


def _readable(record: Any) -> Any:
    """A hosted tool's result, without what only Anthropic can read."""
    if isinstance(record, list):
        return list(map(_readable, record))
    if not isinstance(record, dict):
        return record
    return {
        key: _readable(value)
        for key, value in record.items()
        if value is not None and not key.startswith(("encrypted", "cache_control"))
    }
