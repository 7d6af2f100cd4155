"""The parts of a reply that all tool call formats share: text up to a marker, and call objects."""

import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal, NamedTuple

from jaxinfer.frontend.chat.arguments import read_object
from jaxinfer.frontend.chat.reader import Parse, Reader

Kind = Literal["reasoning", "text", "call", "arguments"]

_ARGUMENTS = "arguments", "parameters"
_FIRST_KEYS = "name", "type", "id", "function", *_ARGUMENTS


class Piece(NamedTuple):
    """A call's text is its tool's name. Arguments belong to the last call."""

    kind: Kind
    text: str


class Scanner(Reader):
    def __init__(self, tool_names: Collection[str]) -> None:
        super().__init__()
        self.tool_names = tool_names
        self.pieces: list[Piece] = []
        self.held: list[Piece] | None = None  # if set, it takes the pieces instead

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            (self.pieces if self.held is None else self.held).append(Piece(kind, text))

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

    def call_objects(self) -> Parse[bool]:
        """Parse one or more call objects, bare or in a list."""
        is_list, found = (yield from self.take("[")), False
        while (yield from self.call_object()):
            found = True
            _ = (yield from self.take(";")) or (yield from self.take(","))
        if is_list:
            yield from self.take("]")
        return found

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
                while (yield from self.take("}")):  # models miscount them
                    pass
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
        yield from read_object(self, partial(self.emit, "arguments"))
        return True

    def _emit_whole(self, text: str) -> bool:
        call: Any = parsed_object(text) or {}
        if isinstance(call.get("function"), dict):  # as OpenAI's API nests it
            call = call["function"]
        name = call.get("name", call.get("function"))
        arguments: Any = next((call[key] for key in _ARGUMENTS if key in call), None)
        if arguments in (None, ""):
            arguments = {}
        elif isinstance(arguments, str):
            arguments = parsed_object(_mended(arguments))
        if not (isinstance(name, str) and name in self.tool_names and isinstance(arguments, dict)):
            return False
        self.emit("call", name)
        self.emit("arguments", json.dumps(arguments))
        return True

    def _key(self) -> Parse[str | None]:
        key = yield from self._string()
        return key if (yield from self.take(":")) else None

    def _string(self) -> Parse[str | None]:
        """A string with no escapes, as names and keys are."""
        for quote in "\"'":
            if (yield from self.take(quote)):
                text = yield from self.word(quote + "\n")
                return text if (yield from self.take(quote)) else None
        return None

    def _object(self) -> Parse[str]:
        parts: list[str] = []
        yield from read_object(self, parts.append)
        return "".join(parts)


def _mended(text: str) -> str:
    """The whole of an object's text as JSON, or "" if more text follows the object."""
    scanner = Scanner(())
    scanner.text, scanner.is_closed = text, True
    next(read_object(scanner, partial(scanner.emit, "arguments")), None)
    return "" if text[scanner.at :].strip() else "".join(piece.text for piece in scanner.pieces)


def parsed_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
