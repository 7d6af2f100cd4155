"""The description of a tool call format."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.scanner import Scanner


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

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        written = (
            self.head % name + json.dumps(arguments, ensure_ascii=False) + self.tail
            for name, arguments in calls
        )
        return self.marker + self.opener + self.separator.join(written) + self.closer
