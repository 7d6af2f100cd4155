"""A request of OpenAI's Responses API, as the fields of a chat."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from jaxinfer_server import wire
from jaxinfer_server.dialects.conversation import TokenLimit
from jaxinfer_server.dialects.responses_tools import Definition, tools_of, typed_arguments
from jaxinfer_server.dialects.sampling import Refusals, refuse_unsupported
from jaxinfer_server.dialects.toolbox import Tool, Toolbox, full_name
from jaxinfer_server.dialects.turns import Turns, as_text, openai_parts, refusal, unpacked

_UNSUPPORTED: Refusals = {
    "conversation": (("",), "Use previous_response_id"),
    "prompt": ((), "Send the prompt's text as instructions and input"),
    "background": ((False,), "Stream the response"),
    "truncation": (("disabled",), "Shorten the input"),
}
# What hosted tools did in earlier turns: the fields of the call, and those of its result. With no
# fields for a result, that is an item of its own.
_HOSTED_CALLS = {
    "web_search_call": (("action",), ("status", "results")),
    "file_search_call": (("queries",), ("status", "results")),
    "code_interpreter_call": (("code",), ("status", "outputs")),
    "image_generation_call": (("revised_prompt",), ("status", "error")),
    "mcp_list_tools": (("server_label",), ("tools", "error")),
    "mcp_approval_request": (("server_label", "name", "arguments"), ()),
    "clock_call": ((), ()),
    "program": (("code",), ()),
    "video_metadata_call": (("video_id", "file_id"), ()),
    "video_read_call": (("video_id", "file_id", "start_seconds", "end_seconds"), ()),
}
_RECORDS = {  # results that are not content
    "shell_call_output": ("output",),
    "apply_patch_call_output": ("status", "output"),
    "program_output": ("status", "result"),
    "mcp_approval_response": ("approve", "reason"),
    "video_metadata_call_output": ("output",),
}
_NO_COMPACTION = "needs OpenAI's encrypted compaction. Send the items themselves, or a summary"


class _Options(msgspec.Struct):
    format: dict[str, Any] | None = None
    effort: str | None = None
    prewarm: bool | None = None


class _Entry(msgspec.Struct):
    definition: Definition | None = None
    reference: Definition | None = None


class _ToolUpdate(msgspec.Struct):
    add: list[_Entry] | None = None
    remove: list[Definition] | None = None
    replace: list[_Entry] | None = None


class _Item(msgspec.Struct):
    """The fields that several types of item share."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None
    summary: list[dict[str, Any]] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    approval_request_id: str | None = None
    namespace: str | None = None
    server_label: str | None = None
    name: str | None = None
    arguments: Any = None
    input: str | None = None
    output: Any = None
    tools: list[dict[str, Any]] | _ToolUpdate | None = None
    reasoning: _Options | None = None
    text: _Options | None = None


class _Choice(Definition):
    mode: str = "auto"


class _Request(msgspec.Struct):
    input: list[_Item]
    instructions: str = ""
    tools: list[Definition] = []
    tool_choice: str | _Choice = "auto"
    max_output_tokens: TokenLimit | None = None
    text: _Options = msgspec.field(default_factory=_Options)
    reasoning: _Options = msgspec.field(default_factory=_Options)
    prompt_cache_options: _Options = msgspec.field(default_factory=_Options)


class _Tools(msgspec.Struct):
    tools: list[Definition]


def as_chat(fields: dict[str, Any], escape: Callable[[str], str]) -> tuple[dict[str, Any], Toolbox]:
    """`input` must be a list of items, with its references resolved."""
    refuse_unsupported(fields, _UNSUPPORTED)
    given = wire.typed(fields, _Request)
    toolbox = Toolbox(escape)
    can_search = any(tool.type == "tool_search" and not tool.is_hosted for tool in given.tools)
    toolbox.declare(tools_of(given.tools, toolbox), may_defer=can_search)
    history = _History(toolbox, given)
    for index, (item, raw) in enumerate(zip(given.input, fields["input"], strict=True)):
        history.add(item, raw, f"input[{index}]")
    chat = {
        "messages": history.turns.messages(),
        **toolbox.fields(_choice(given.tool_choice, toolbox)),
        "max_tokens": 0 if given.prompt_cache_options.prewarm else given.max_output_tokens,
        "response_format": history.format,
        "reasoning_effort": history.effort,
    }
    return fields | wire.without_nulls(chat), toolbox


def _choice(choice: str | _Choice, toolbox: Toolbox) -> Any:
    if isinstance(choice, str):
        return choice
    if choice.type != "allowed_tools":
        if choice.is_hosted and choice.family not in toolbox.known:
            toolbox.leave_out(choice.family)
        return toolbox.chosen(_name(choice))
    allowed = [
        toolbox.chosen(name)
        for reference in choice.tools or ()
        if reference.family not in toolbox.hosted
        for name in [tool.full_name for tool in _named(reference, toolbox)] or [_name(reference)]
    ]
    if choice.tools and not allowed and choice.mode == "required":
        toolbox.chosen(choice.tools[0].family)  # which is hosted, so this refuses
    return {"allowed_tools": {"mode": choice.mode, "tools": allowed}}


def _name(reference: Definition) -> str:
    if reference.type in ("function", "custom", "namespace"):
        return full_name(reference.namespace, reference.name or "")
    return reference.family


def _named(reference: Definition, toolbox: Toolbox) -> list[Tool]:
    return toolbox.find(_name(reference))


class _History:
    def __init__(self, toolbox: Toolbox, request: _Request) -> None:
        self.turns = Turns()
        self.format, self.effort = request.text.format, request.reasoning.effort
        self._toolbox = toolbox
        if request.instructions:
            self.turns.say("system", [request.instructions])

    def add(self, item: _Item, raw: dict[str, Any], place: str) -> None:
        turns, kind = self.turns, item.type or "message"
        call_id = item.call_id or item.approval_request_id or item.id
        match kind:
            case "message":
                turns.say(item.role, openai_parts(item.content, f"{place}.content"))
            case "reasoning":
                turns.think(
                    _joined(item.content)
                    or unpacked(item.encrypted_content)
                    or _joined(item.summary)
                )
            case "function_call":
                turns.call(call_id, full_name(item.namespace, item.name or ""), item.arguments)
            case "custom_tool_call":
                name = full_name(item.namespace, item.name or "")
                turns.call(call_id, name, {"input": item.input})
            case "shell_call" | "local_shell_call" | "apply_patch_call" | "computer_call":
                name = kind.removesuffix("_call")
                turns.call(call_id, name, typed_arguments(name, raw))
            case "tool_search_call":
                turns.call(call_id or "search", "tool_search", item.arguments)
            case "tool_search_output":
                found = self._toolbox.add(self._defined(raw))
                turns.result(call_id or "search", [found or "No tools were found."])
            case "additional_tools":
                turns.announce(self._toolbox.add(self._defined(raw), not turns.has_reply))
            case "configuration_update":
                self._update(item)
            case "mcp_call":
                turns.call(item.id, full_name(item.server_label, item.name or ""), item.arguments)
                turns.result(item.id, [as_text(raw.get("error") or item.output or "")])
            case "current_time_reminder":
                turns.say("system", [f"The time is {raw.get('current_time')}."])
            case "reasoning_deadline":
                turns.say("system", [f"Answer by {raw.get('deadline')}."])
            case "compaction" | "compaction_trigger":
                raise refusal(place, _NO_COMPACTION)
            case _ if kind in _HOSTED_CALLS:
                asked, answered = _HOSTED_CALLS[kind]
                turns.call(call_id, kind.removesuffix("_call"), _picked(raw, asked))
                if answered:
                    turns.result(call_id, [as_text(_picked(raw, answered))])
            case _ if kind in _RECORDS:
                turns.result(call_id, [as_text(_picked(raw, _RECORDS[kind]))])
            case "video_read_call_output" if isinstance(item.output, dict):
                raise refusal(place, "is video, and only text and images are read. Send its frames")
            case _ if kind.endswith("_call_output"):
                output = [item.output] if kind == "computer_call_output" else item.output
                turns.result(call_id, openai_parts(output, f"{place}.output"))
            case _:
                raise refusal(place, f"has the unknown type {kind!r:.40}. Send it as a message")

    def _defined(self, raw: dict[str, Any]) -> Iterator[Tool]:
        return tools_of(wire.typed(raw, _Tools).tools, self._toolbox)

    def _update(self, item: _Item) -> None:
        toolbox, is_early = self._toolbox, not self.turns.has_reply
        self.format = item.text.format if item.text else self.format
        self.effort = (item.reasoning and item.reasoning.effort) or self.effort
        if not isinstance(update := item.tools, _ToolUpdate):
            return
        if update.replace is None:
            gone: Any = (tool for named in update.remove or () for tool in _named(named, toolbox))
        else:
            gone = list(toolbox.offered.values())
        notes = [toolbox.remove(gone, is_early)]
        entries = (self._entry(entry) for entry in update.replace or update.add or ())
        notes.append(toolbox.add((t for tools in entries for t in tools), is_early))
        self.turns.announce("\n".join(filter(None, notes)))

    def _entry(self, entry: _Entry) -> Iterator[Tool]:
        if entry.definition:
            yield from tools_of([entry.definition], self._toolbox)
        elif entry.reference and (tools := _named(entry.reference, self._toolbox)):
            yield from tools
        elif entry.reference and not entry.reference.is_hosted:
            name = _name(entry.reference)
            raise refusal("input", f"adds the tool {name!r:.140}, which is not in tools. Define it")


def _joined(parts: str | list[dict[str, Any]] | None) -> str:
    if isinstance(parts, list):
        return "\n".join(as_text(part.get("text") or "") for part in parts)
    return parts or ""


def _picked(item: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: item[name] for name in names if item.get(name) is not None}
