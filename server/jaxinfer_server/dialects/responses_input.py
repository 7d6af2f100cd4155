"""A request of OpenAI's Responses API, as the fields of a chat."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer_server import wire
from jaxinfer_server.dialects.conversation import TokenLimit
from jaxinfer_server.dialects.sampling import refuse_unsupported

_STATELESS = "This server stores nothing. Send the whole conversation as `input`"
_UNSUPPORTED = {
    "previous_response_id": (("",), _STATELESS),
    "conversation": (("",), _STATELESS),
    "prompt": ((), _STATELESS),
    "background": ((False,), "Stream the response"),
    "truncation": (("disabled",), "Shorten the input"),
}
# A custom tool takes free text, and models know only functions.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Item(msgspec.Struct):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None
    summary: list[dict[str, Any]] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[dict[str, Any]] | None = None


class _Tool(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "list[_Tool] | None" = None


class _Choice(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: str = "auto"
    tools: list[_Tool] = []


class _Options(msgspec.Struct):
    format: dict[str, Any] | None = None
    effort: str | None = None


class _Call(msgspec.Struct):
    input: str | list[_Item]
    instructions: str = ""
    tools: list[_Tool] = []
    tool_choice: str | _Choice = "auto"
    max_output_tokens: TokenLimit | None = None
    text: _Options = msgspec.field(default_factory=_Options)
    reasoning: _Options = msgspec.field(default_factory=_Options)
    include: list[str] = []


class ToolName(NamedTuple):
    name: str | None
    namespace: str | None
    is_custom: bool


def as_chat(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, ToolName]]:
    """Also returns the client's name for each tool, keyed by the name that the model sees."""
    refuse_unsupported(fields, _UNSUPPORTED)
    call = wire.typed(fields, _Call)
    if "message.output_text.logprobs" in call.include:
        raise RequestError("include cannot have logprobs. Use /v1/chat/completions.", "include")
    items = [_Item(role="user", content=call.input)] if isinstance(call.input, str) else call.input
    if call.instructions:
        items = [_Item(role="system", content=call.instructions), *items]
    tools = list(_flattened(call.tools, None))
    choice: Any = call.tool_choice
    if isinstance(choice, _Choice):
        named = [
            {"function": {"name": name}} for name in [t.name for t in choice.tools] or [choice.name]
        ]
        is_list = choice.type == "allowed_tools"
        choice = {"allowed_tools": {"mode": choice.mode, "tools": named}} if is_list else named[0]
    chat = {
        "messages": _turns(items),
        "tools": [{"function": function} for function, _ in tools],
        "tool_choice": choice,
        "max_tokens": call.max_output_tokens,
        "response_format": call.text.format,
        "reasoning_effort": call.reasoning.effort,
    }
    return fields | wire.without_nulls(chat), {function["name"]: name for function, name in tools}


def _flattened(
    tools: list[_Tool], namespace: str | None
) -> Iterator[tuple[dict[str, Any], ToolName]]:
    for tool in tools:
        function = {
            "name": _joined(namespace, tool.name),
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": tool.strict,
        }
        if tool.type == "namespace":
            yield from _flattened(tool.tools or [], tool.name)
        elif tool.type == "function":
            yield function, ToolName(tool.name, namespace, False)
        elif tool.type == "custom":
            if grammar := (tool.format or {}).get("definition"):
                function["description"] = (
                    f"{tool.description or ''}\nThe input's grammar:\n{grammar}"
                )
            yield function | {"parameters": _FREE_TEXT}, ToolName(tool.name, namespace, True)
        elif not tool.type.startswith("web_search"):  # which Codex always offers
            raise RequestError(
                f"tools has the hosted tool {tool.type:.40}. Offer it as a function.", "tools"
            )


def _turns(items: list[_Item]) -> list[dict[str, Any]]:
    """The reasoning, the text and the calls of one reply are separate items, but one turn."""
    turns: list[dict[str, Any]] = []
    for item in items:
        if item.type.endswith("_output"):
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            continue
        if item.type == "message" and item.role != "assistant":
            turns.append({"role": item.role, "content": item.content})
            continue
        if not turns or turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": [], "tool_calls": []})
        parts: list[Any] = [item.content] if isinstance(item.content, str) else item.content or []
        if item.type == "message":
            turns[-1]["content"] += parts
        elif item.type == "reasoning":
            texts = (
                p if isinstance(p, str) else p.get("text", "") for p in parts or item.summary or ()
            )
            turns[-1]["reasoning"] = "\n".join(map(str, texts))
        else:
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            function = {"name": _joined(item.namespace, item.name), "arguments": arguments}
            turns[-1]["tool_calls"].append(
                {"id": item.call_id, "type": "function", "function": function}
            )
    return turns


def _joined(namespace: str | None, name: str | None) -> str | None:
    return f"{namespace}.{name}" if namespace else name
