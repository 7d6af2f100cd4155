"""Custom tools, files and the older `functions` of OpenAI's chat, as its plain fields."""

from typing import Any, NamedTuple

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer_server import wire
from jaxinfer_server.dialects.toolbox import custom_tool
from jaxinfer_server.dialects.turns import openai_parts, refusal


class _Request(msgspec.Struct):
    messages: list[dict[str, Any]]
    tools: list[Any] = []
    tool_choice: Any = None
    functions: list[Any] = []
    function_call: Any = None


class PlainChat(NamedTuple):
    fields: dict[str, Any]
    custom_names: frozenset[str]
    has_functions: bool  # so a call comes back as `function_call`


def plain_chat(fields: dict[str, Any]) -> PlainChat:
    given = wire.typed(fields, _Request)
    plain = {"messages": _messages(given.messages), "tools": list(map(_tool, given.tools))}
    choice = _tool(given.tool_choice)
    match choice:
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            choice = choice | {"allowed_tools": allowed | {"tools": list(map(_tool, tools))}}
    if given.functions and given.tools:
        raise RequestError("functions is the older form of tools. Send one.", "functions")
    if choice is None and (named := given.function_call):
        choice = {"function": named} if isinstance(named, dict) else named
    fields = fields | plain | {"tool_choice": choice, "functions": None, "function_call": None}
    if given.functions:
        tools = [{"function": function} for function in given.functions]
        fields |= {"tools": tools, "parallel_tool_calls": False}
    custom_names = frozenset(
        tool["function"]["name"]
        for tool, original in zip(plain["tools"], given.tools, strict=True)
        if tool is not original
    )
    return PlainChat(wire.without_nulls(fields), custom_names, bool(given.functions))


def _tool(tool: Any) -> Any:
    match tool:
        case {"type": "custom", "custom": {"name": str(name)} as custom}:
            match custom.get("format"):
                case {"grammar": dict(grammar)}:
                    pass
                case _:
                    grammar = {}
            return {"function": custom_tool(name, custom.get("description"), grammar).function}
    return tool


def _messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    turns, call_id = [], "call_0"  # the older calls have no ids, and some templates need them
    for index, message in enumerate(messages):
        turn, place = dict(message), f"messages[{index}]"
        if turn.pop("audio", None) and not turn.get("content"):
            raise refusal(place, "is audio, and only text and images are read. Send a transcript")
        if isinstance(turn.get("content"), list):
            turn["content"] = openai_parts(turn["content"], f"{place}.content")
        if isinstance(turn.get("tool_calls"), list):
            turn["tool_calls"] = list(map(_call, turn["tool_calls"]))
        if (function := turn.pop("function_call", None)) and not turn.get("tool_calls"):
            call_id = f"call_{index}"
            turn["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        if turn.get("role") == "function":
            turn |= {"role": "tool", "tool_call_id": call_id}
        turns.append(turn)
    return turns


def _call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": text}}:
            function = {"name": name, "arguments": {"input": text}}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call
