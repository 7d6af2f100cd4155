"""The description of a tool call format."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.scanner import Scanner
from jaxinfer.frontend.grammar.notation import Notation

VARIANT_SAMPLE = {"a": "x\\y", "b": ["z"]}


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as: marker, opener, (head, arguments, tail) with separators, closer."""

    name: str  # for --tool-call-parser
    parse: Callable[[Scanner], Parse[None]]  # parses an answer: its text and its calls
    marker: str  # if empty, calls can only begin an answer
    opener: str
    head: str  # with %s for the tool's name
    tail: str
    separator: str
    closer: str
    # Markers that the parser must see, even if they are special tokens. The first begins calls.
    tokens: tuple[str, ...]
    parse_calls: Callable[[Scanner], Parse[bool]]  # parses what follows that first one
    notation: Notation | None = None  # of the arguments, unless they are JSON
    aliases: tuple[str, ...] = ()  # vLLM's other names for it
    other_heads: tuple[str, ...] = ()  # that models write, though templates do not
    is_numbered: bool = False  # the last 0 of the head stands for the call's number
    is_single: bool = False  # a call ends the turn
    ends: tuple[str, ...] = ()  # the tokens that end a turn, with calls or without
    # A template that writes no calls is of this format if its source has one of these.
    signs: tuple[str, ...] = ()
    # Among variants, this one is the template's if it writes VARIANT_SAMPLE with this text.
    tell: str = ""

    @property
    def heads(self) -> tuple[str, ...]:
        return self.head, *self.other_heads

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        written = (self.head % name + self._written(given) + self.tail for name, given in calls)
        return self.marker + self.opener + self.separator.join(written) + self.closer

    def _written(self, arguments: Any) -> str:
        if self.notation and isinstance(arguments, dict):
            return self.notation.write(arguments)
        return json.dumps(arguments, ensure_ascii=False)
