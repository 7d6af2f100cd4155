"""Reading text that is still arriving.

A parser is a generator that yields whenever it needs more text. It is written as if it had the
whole text, so its result cannot depend on how the text was split into deltas.
"""

import json
from collections.abc import Callable, Collection, Generator
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Kind = Literal["reasoning", "text", "call", "arguments"]

_ARGUMENTS = "arguments", "parameters"
_FIRST_KEYS = "name", "type", "id", *_ARGUMENTS


class Piece(NamedTuple):
    """A call's text is its tool's name. Arguments belong to the last call."""

    kind: Kind
    text: str


class Scanner:
    def __init__(self, tool_names: Collection[str]) -> None:
        self.tool_names = tool_names
        self.text = ""
        self.at = 0  # the read position; a parser that fails restores it
        self.is_closed = False
        self.pieces: list[Piece] = []

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.pieces.append(Piece(kind, text))

    def peek(self) -> Parse[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.is_closed:
            yield
        return self.text[self.at : self.at + 1]

    def skip_space(self) -> Parse[str]:
        """Returns the character after it."""
        while (character := (yield from self.peek())).isspace():
            self.at += 1
        return character

    def take(self, literal: str) -> Parse[bool]:
        """Consume whitespace and `literal`. If it is not next, consume nothing."""
        start = self.at
        yield from self.skip_space()
        for character in literal:
            if (yield from self.peek()) != character:
                self.at = start
                return False
            self.at += 1
        return True

    def word(self, ends: str) -> Parse[str]:
        start = self.at
        while (character := (yield from self.peek())) and character not in ends:
            self.at += 1
        return self.text[start : self.at]

    def pass_until(self, marker: str | None, kind: Kind) -> Parse[bool]:
        """Emit the text up to the space before `marker`, or all of it if there is no marker."""
        while True:
            rest = self.text[self.at :]
            found = rest.find(marker) if marker else -1
            safe = len(rest)
            if marker and found >= 0:
                safe = len(rest[:found].rstrip())
            elif marker and not self.is_closed:
                begun = next(n for n in reversed(range(len(marker))) if rest.endswith(marker[:n]))
                safe = len(rest[: len(rest) - begun].rstrip())
            self.emit(kind, rest[:safe])
            self.text, self.at = rest[safe:], 0
            if found >= 0 or self.is_closed:
                return found >= 0
            yield

    def calls_among_text(
        self, marker: str, calls: Callable[["Scanner"], Parse[bool]]
    ) -> Parse[None]:
        """Parse calls after each marker. If none follows, the marker is ordinary text."""
        while (yield from self.pass_until(marker, "text")):
            yield from self.take(marker)
            after = self.at
            if (yield from calls(self)):
                yield from self.skip_space()
            else:
                self.emit("text", self.text[:after])
                self.at = after

    def call_object(self) -> Parse[bool]:
        """Parse {"name": ..., "arguments": {...}}. It is streamed if the name comes first."""
        start = self.at
        first = (yield from self._key()) if (yield from self.take("{")) else None
        if first == "name":
            name = yield from self._string()
            second = (yield from self._key()) if (yield from self.take(",")) else None
            if second in _ARGUMENTS and (yield from self.call(name)):
                while (yield from self.take(",")) and (yield from self._key()):
                    yield from self._string()  # such as an id
                yield from self.take("}")
                return True
        self.at = start
        if first in _FIRST_KEYS and self._emit_whole((yield from self._object())):
            return True
        self.at = start
        return False

    def call(self, name: str | None) -> Parse[bool]:
        """The arguments of a known tool, streamed."""
        if name is None or name not in self.tool_names or (yield from self.skip_space()) != "{":
            return False
        self.emit("call", name)
        yield from self._object(streamed=True)
        return True

    def _emit_whole(self, text: str) -> bool:
        call: Any = parsed_object(text) or {}
        arguments: Any = next((call[key] for key in _ARGUMENTS if key in call), {})
        arguments = parsed_object(arguments) if isinstance(arguments, str) else arguments
        name = call.get("name")
        if not (isinstance(name, str) and name in self.tool_names and isinstance(arguments, dict)):
            return False
        self.emit("call", name)
        self.emit("arguments", json.dumps(arguments))
        return True

    def _key(self) -> Parse[str | None]:
        key = yield from self._string()
        return key if (yield from self.take(":")) else None

    def _string(self) -> Parse[str | None]:
        """A JSON string with no escapes, as names and keys are."""
        if not (yield from self.take('"')):
            return None
        text = yield from self.word('"\n')
        return text if (yield from self.take('"')) else None

    def _object(self, streamed: bool = False) -> Parse[str]:
        """From an opening brace to the one that closes it, or to the end of the text."""
        yield from self.skip_space()
        start, depth, in_string, is_escaped = self.at, 0, False, False
        while character := (yield from self.peek()):
            self.at += 1
            if in_string:
                in_string = is_escaped or character != '"'
                is_escaped = not is_escaped and character == "\\"
            else:
                in_string = character == '"'
                depth += (character == "{") - (character == "}")
            if streamed and (not depth or self.at == len(self.text)):
                self.emit("arguments", self.text[start : self.at])
                start = self.at
            if not depth:
                break
        return self.text[start : self.at]


def parsed_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
