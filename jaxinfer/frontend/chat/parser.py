"""A reply's text, split into reasoning, answer and tool calls as it arrives."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.scanner import Piece, Scanner, parsed_object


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
    """Reasoning passes through a second scanner, since a model may call a tool and end its reply
    without closing the reasoning."""

    def __init__(self, layout: ReplyLayout) -> None:
        self._layout = layout
        self._reply, self._reasoning = Scanner(layout.tool_names), Scanner(layout.tool_names)
        self._parse_reply, self._parse_reasoning = self._split_reply(), self._split_reasoning()
        self._calls_are_drafts = False  # the reasoning was closed, or the reply was cut off

    def feed(self, text: str, is_last: bool, is_cut_off: bool = False) -> list[Piece]:
        """`is_cut_off` says that a limit ended the reply, and not the model."""
        reply, reasoning = self._reply, self._reasoning
        reply.text += text
        reply.is_closed = is_last
        next(self._parse_reply, None)
        reasoning.text += "".join(piece.text for piece in reply.pieces if piece.kind == "reasoning")
        reasoning.is_closed |= is_last
        self._calls_are_drafts |= is_cut_off
        next(self._parse_reasoning, None)
        pieces = reasoning.pieces + [piece for piece in reply.pieces if piece.kind != "reasoning"]
        reply.pieces, reasoning.pieces = [], []
        return _joined(pieces)

    def _split_reply(self) -> Parse[None]:
        scanner, thinking, calls = self._reply, self._layout.thinking, self._layout.calls
        if thinking and (not thinking.opening or (yield from scanner.take(thinking.opening))):
            yield from scanner.skip_space()
            self._calls_are_drafts = yield from scanner.pass_until(thinking.closing, "reasoning")
            self._reasoning.is_closed = True
            yield from scanner.take(thinking.closing)
            yield from scanner.skip_space()
        yield from calls.parse(scanner) if calls else scanner.pass_until(None, "text")

    def _split_reasoning(self) -> Parse[None]:
        """Calls are held back, and are reasoning after all unless they end the reply."""
        scanner, calls = self._reasoning, self._layout.calls
        if calls is None:
            yield from scanner.pass_until(None, "reasoning")
            return
        marker = calls.tokens[0]
        while (yield from scanner.pass_until(marker, "reasoning")):
            held: list[Piece] = []
            scanner.held, is_call = held, True
            while is_call and (yield from scanner.take(marker)):
                after = scanner.at
                if not (is_call := (yield from calls.parse_calls(scanner))):
                    scanner.at = after
            scanner.held, end = None, scanner.at
            is_at_end = is_call and not (yield from scanner.skip_space())
            if is_at_end and not self._calls_are_drafts and _are_whole(held):
                scanner.pieces += held
                return
            scanner.emit("reasoning", scanner.text[:end])
            scanner.at = end


def _joined(pieces: list[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for kind, group in itertools.groupby(pieces, lambda piece: piece.kind):
        run = list(group)
        joined += run if kind == "call" else [Piece(kind, "".join(text for _, text in run))]
    return joined


def _are_whole(calls: list[Piece]) -> bool:
    arguments = (text for kind, text in _joined(calls) if kind == "arguments")
    return all(parsed_object(text) is not None for text in arguments)
