"""The parts of a reply that all tool call formats share: text up to a marker, and call objects."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from jaxinfer.frontend.chat.arguments import mended, read_object
from jaxinfer.frontend.chat.reader import Parse, Reader, first_marker

Kind = Literal["reasoning", "text", "call", "arguments"]

_IN_NAME = re.compile(r"[\w.:/-]")
_ARGUMENTS = "arguments", "parameters"
_FIRST_KEYS = "name", "type", "id", "function", *_ARGUMENTS


class Piece(NamedTuple):
    """A call's text is its tool's name. Arguments belong to the last call."""

    kind: Kind
    text: str


class Scanner(Reader):
    def __init__(self, tool_names: Collection[str], schemas: Mapping[str, Any]) -> None:
        super().__init__()
        self.tool_names = tool_names
        self.schemas = schemas  # of the tools' parameters
        self.is_cut_off = False  # something other than the model ended the text
        self.pieces: list[Piece] = []
        self.held: list[Piece] | None = None  # if set, it takes the pieces instead

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            (self.pieces if self.held is None else self.held).append(Piece(kind, text))

    def write_arguments(self, text: str) -> None:
        self.emit("arguments", text)

    def pass_until(self, kind: Kind, *markers: str) -> Parse[bool]:
        """Emit the text up to the space before a marker, or all of it if there is none."""
        while True:
            rest = self.text[self.at :]
            safe, found = first_marker(rest, 0, markers, self.is_closed)
            if found or (markers and not self.is_closed):
                safe = len(rest[:safe].rstrip())
            self.emit(kind, rest[:safe])
            self.text, self.at = rest[safe:], 0
            if found or self.is_closed:
                return bool(found)
            yield

    def calls_among_text(
        self, marker: str, calls: Callable[["Scanner"], Parse[bool]], *heads: str
    ) -> Parse[None]:
        """Parse calls after each marker. If none follows, the marker is ordinary text.

        `heads` begin calls whose marker the model has left out.
        """
        while (yield from self.pass_until("text", marker, *heads)):
            if not (is_marked := (yield from self.take(marker))):
                yield from self.skip_space()
            after, self.ran_out = self.at + (not is_marked), False
            found = yield from calls(self)
            if self.is_cut_off and self.ran_out:  # the rest is the markup of an unfinished call
                return
            if found:
                yield from self.skip_space()
            else:
                self.emit("text", self.text[:after])
                self.at = after

    def name(self) -> Parse[str]:
        """What could be a tool's name, or "" if the text ends in it."""
        yield from self.skip_space()
        start = self.at
        while _IN_NAME.match(character := (yield from self.peek())):
            self.at += 1
        return self.text[start : self.at] if character else ""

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
        yield from read_object(self, self.write_arguments)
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
            arguments = parsed_object(mended(arguments))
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


def parsed_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
