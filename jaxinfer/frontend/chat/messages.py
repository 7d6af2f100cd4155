"""OpenAI's many shapes of a message, reduced to the one that templates expect."""

import contextlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

from jaxinfer.errors import RequestError
from jaxinfer.frontend.tokenizers.base import Tokenizer

ROLES = ("system", "developer", "user", "assistant", "tool")
IMAGES = ("image_url", "image_pil", "image", "input_image")
REASONING = ("reasoning_content", "thinking", "reasoning")  # the names that templates read it by
MAX_MESSAGES = 20_000
MAX_CALL_VALUES = 1_000_000
MAX_SPELLED_CONTROLS = 250_000  # an escaped token is several times longer than its text

Turn = dict[str, Any]


class Escaper:
    """Hides the control tokens in one request's text, but for the `allowed` ones."""

    def __init__(self, tokenizer: Tokenizer, allowed: Collection[str] = ()) -> None:
        self._tokenizer, self._allowed = tokenizer, allowed
        self._count = 0

    def __call__(self, text: str) -> str:
        return self._tokenizer.control_phrases.sub(self._hidden, text)

    def _hidden(self, control: str) -> str:
        self._count += 1
        if self._count > MAX_SPELLED_CONTROLS:
            _refuse(f"The messages spell over {MAX_SPELLED_CONTROLS:,} special tokens. Send fewer")
        return control if control in self._allowed else self._tokenizer.escape_control(control)


def normalize_messages(
    messages: Sequence[Mapping[str, Any]],
    escape: Callable[[str], str],
    on_image: Callable[[Mapping[str, Any], str], str] | None = None,
) -> list[Turn]:
    """Give each turn a string as content. A developer turn becomes a system turn.

    Only user and tool turns are escaped. `on_image` gets each image's part and its place, and
    returns its placeholder text.
    """
    if not messages:
        _refuse("messages must hold at least one message")
    if len(messages) > MAX_MESSAGES:
        _refuse(f"messages holds {len(messages):,} messages. Send at most {MAX_MESSAGES:,}")
    turns, values = [], 0
    for index, message in enumerate(messages):
        place = f"messages[{index}]"
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            _refuse(f"{place} must be an object whose role is one of {', '.join(ROLES)}")
        turn = {key: value for key, value in message.items() if value is not None}
        content = turn.pop("content", turn.get("refusal", ""))
        if calls := turn.pop("tool_calls", None):
            if not isinstance(calls, list):
                _refuse(f"{place}.tool_calls must be a list")
            values += sum(_count_values(call, place) for call in calls)
            if values > MAX_CALL_VALUES:
                _refuse(f"The tool calls hold over {MAX_CALL_VALUES:,} JSON values. Send fewer")
            turn["tool_calls"] = list(map(_tool_call, calls))
        if turn["role"] in ("system", "developer"):
            turns.append(turn | turn_of(_text(content, place, str, None), "system"))
        elif turn["role"] == "assistant":
            if given := [turn[key] for key in REASONING if key in turn]:
                turn = {"thinking": given[0], **turn, "reasoning_content": given[0]}
            turns.append(turn | {"content": _text(content, place, str, None)})
        else:
            text = _text(content, place, escape, on_image)
            turns.append(escaped(turn, escape) | {"content": text})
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


def _count_values(call: Any, place: str) -> int:
    """An upper bound, found without parsing: a parsed value takes many times its text's memory."""
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        _refuse(f"each of {place}.tool_calls must have a `function` object")
    arguments = call["function"].get("arguments")
    return 1 + (sum(map(arguments.count, ",[{")) if isinstance(arguments, str) else 0)


class _Arguments(dict[str, Any]):
    """With the text that they were sent as. A template cannot see a private attribute."""

    def __init__(self, arguments: dict[str, Any], text: str) -> None:
        super().__init__(arguments)
        self._text = text


def with_argument_text(turn: Turn) -> Turn:
    """For the templates that take calls as the wire carries them."""
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        given = call["function"]["arguments"]
        text = given._text if isinstance(given, _Arguments) else given  # noqa: SLF001
        text = text if isinstance(text, str) else json.dumps(given, ensure_ascii=False)
        function = call["function"] | {"arguments": text}
        calls.append({"type": "function", **call, "function": function})
    return turn | {"tool_calls": calls}


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """The wire carries arguments as JSON text, and templates expect the object."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # Arguments that are not valid JSON, as after a cut-off call, stay text.
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(arguments)
            arguments = _Arguments(parsed, arguments) if isinstance(parsed, dict) else parsed
    return {**call, "function": {**call["function"], "arguments": arguments}}


def escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {escaped(key, escape): escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _refuse(problem: str) -> NoReturn:
    raise RequestError(f"{problem}.", "messages")
