"""OpenAI's many shapes of a message, reduced to the one that templates expect."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jaxinfer.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool")


def normalize_messages(
    messages: Sequence[Mapping[str, Any]], escape: Callable[[str], str]
) -> list[dict[str, Any]]:
    """Give each turn a string as content, and merge all system and developer turns into one.

    Many templates refuse or drop a system turn that is not the first.
    """
    if not messages:
        _refuse("messages must hold at least one message")
    instructions, turns = [], []
    for index, message in enumerate(messages):
        place = f"messages[{index}]"
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            _refuse(f"{place} must be an object whose role is one of {', '.join(ROLES)}")
        turn = {key: value for key, value in message.items() if value is not None}
        turn["content"] = _text(turn.get("content", turn.get("refusal", "")), place)
        if calls := turn.pop("tool_calls", None):
            if not isinstance(calls, list):
                _refuse(f"{place}.tool_calls must be a list")
            turn["tool_calls"] = [_tool_call(call, place) for call in calls]
        if turn["role"] in ("system", "developer"):
            instructions.append(turn["content"])
        else:
            turns.append(turn if turn["role"] == "assistant" else _escaped(turn, escape))
    if instructions:
        turns.insert(0, {"role": "system", "content": "\n\n".join(instructions)})
    return turns


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        _refuse(f"{place}.content must be a string, a list of parts or null")
    return "\n".join(_part_text(part, f"{place}.content[{i}]") for i, part in enumerate(content))


def _part_text(part: Any, place: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        _refuse(f"{place} must be an object")
    kind = part.get("type", "text")
    if kind not in ("text", "input_text", "output_text", "refusal"):
        _refuse(f"{place} has the type {kind!r:.40}, and this model reads only text")
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        _refuse(f"{place}.text must be a string")
    return text


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """The wire carries arguments as JSON text, and templates expect the object."""
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        _refuse(f"each of {place}.tool_calls must have a `function` object")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            _refuse(f"the arguments in {place}.tool_calls are not valid JSON")
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _refuse(problem: str) -> NoReturn:
    raise RequestError(f"{problem}.", "messages")
