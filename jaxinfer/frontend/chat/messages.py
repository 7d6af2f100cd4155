"""OpenAI's many shapes of a message, reduced to the one that templates expect."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jaxinfer.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool")
IMAGES = ("image_url", "image_pil", "image", "input_image")

Turn = dict[str, Any]


def normalize_messages(
    messages: Sequence[Mapping[str, Any]],
    escape: Callable[[str], str],
    on_image: Callable[[Mapping[str, Any], str], str] | None = None,
) -> list[Turn]:
    """Give each turn a string as content, and merge all system and developer turns into one.

    Many templates refuse or drop a system turn that is not the first. `on_image` gets each
    image's part and its place, and returns its placeholder text.
    """
    if not messages:
        _refuse("messages must hold at least one message")
    instructions, turns = [], []
    for index, message in enumerate(messages):
        place = f"messages[{index}]"
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            _refuse(f"{place} must be an object whose role is one of {', '.join(ROLES)}")
        turn = {key: value for key, value in message.items() if value is not None}
        content = turn.pop("content", turn.get("refusal", ""))
        if calls := turn.pop("tool_calls", None):
            if not isinstance(calls, list):
                _refuse(f"{place}.tool_calls must be a list")
            turn["tool_calls"] = [_tool_call(call, place) for call in calls]
        if turn["role"] in ("system", "developer"):
            instructions.append(_text(content, place, str, None))
        elif turn["role"] == "assistant":
            if "reasoning" in turn:
                turn.setdefault("reasoning_content", turn["reasoning"])
            turns.append(turn | {"content": _text(content, place, str, None)})
        else:
            text = _text(content, place, escape, on_image)
            turns.append(escaped(turn, escape) | {"content": text})
    if instructions:
        turns.insert(0, turn_of("\n\n".join(instructions), "system"))
    return turns


def turn_of(content: str, role: str = "user") -> Turn:
    return {"role": role, "content": content}


def _text(
    content: Any,
    place: str,
    escape: Callable[[str], str],
    on_image: Callable[[Mapping[str, Any], str], str] | None,
) -> str:
    if not isinstance(content, str | list):
        _refuse(f"{place}.content must be a string, a list of parts or null")
    pieces, follows_text = [], False
    for index, part in enumerate([content] if isinstance(content, str) else content):
        where = f"{place}.content[{index}]"
        if isinstance(part, Mapping) and part.get("type") in IMAGES:
            if on_image is None:
                _refuse(
                    f"{where} is an image, and only text is read there. Images need a vision "
                    "model, and go in user or tool messages"
                )
            pieces.append(on_image(part, where))
            follows_text = False
        else:
            separator = "\n" if follows_text else ""
            pieces.append(separator + escape(_part_text(part, where)))
            follows_text = True
    return "".join(pieces)


def _part_text(part: Any, place: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        _refuse(f"{place} must be an object")
    kind = part.get("type", "text")
    if kind not in ("text", "input_text", "output_text", "refusal"):
        _refuse(f"{place} has the type {kind!r:.40}, and only text and images are read")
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
        # Arguments that are not valid JSON, as after a cut-off call, stay text.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {escaped(key, escape): escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _refuse(problem: str) -> NoReturn:
    raise RequestError(f"{problem}.", "messages")
