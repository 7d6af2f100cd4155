"""A reply's text, split into reasoning, answer and tool calls as it arrives."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.scanner import Parse, Piece, Scanner


class Thinking(NamedTuple):
    """The markers around reasoning. `opening` is empty where the prompt has written it."""

    opening: str
    closing: str


@dataclass(frozen=True)
class ReplyLayout:
    """What a reply may hold besides its answer: reasoning, and tool calls."""

    thinking: Thinking | None = None
    calls: CallFormat | None = None
    tool_names: frozenset[str] = frozenset()

    @property
    def markers(self) -> tuple[str, ...]:
        return *(self.thinking or ()), *(self.calls.tokens if self.calls else ())


class ReplyParser:
    def __init__(self, layout: ReplyLayout) -> None:
        self._scanner = Scanner(layout.tool_names)
        self._parse = _parse(self._scanner, layout)

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        scanner = self._scanner
        scanner.text += text
        scanner.is_closed = is_last
        next(self._parse, None)
        pieces, scanner.pieces = scanner.pieces, []
        return pieces


def _parse(scanner: Scanner, layout: ReplyLayout) -> Parse[None]:
    thinking = layout.thinking
    if thinking and (not thinking.opening or (yield from scanner.take(thinking.opening))):
        yield from scanner.skip_space()
        yield from scanner.pass_until(thinking.closing, "reasoning")
        yield from scanner.take(thinking.closing)
        yield from scanner.skip_space()
    yield from layout.calls.parse(scanner) if layout.calls else scanner.pass_until(None, "text")
