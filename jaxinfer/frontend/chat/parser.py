"""A reply's text, split into reasoning, answer and tool calls as it arrives."""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse, first_marker
from jaxinfer.frontend.chat.scanner import Kind, Piece, Scanner, parsed_object

_TAG = re.compile("<[^<>]+>")


class Thinking(NamedTuple):
    """The markers around reasoning. `opening` is empty where the prompt has written it."""

    opening: str
    closing: str
    header_end: str = ""  # if the answer has a header, which ends with this


@dataclass(frozen=True)
class Envelope:
    """A format for the whole of a reply, in which the answer too may have markers."""

    parse: Callable[[Scanner], Parse[None]]
    tokens: tuple[str, ...]  # that `parse` must see
    reads_calls: bool  # otherwise they are looked for in the answer
    answer_opening: str | None = ""  # None if it is only known as a pattern
    has_known_calls: bool = True  # the layout's call format writes what `parse` reads
    preamble: tuple[str, str] | None = None  # the markers around text that comes before a call


@dataclass(frozen=True)
class ReplyLayout:
    """What a reply may hold besides its answer: reasoning, and tool calls."""

    thinking: Thinking | None = None
    calls: CallFormat | None = None
    tool_names: frozenset[str] = frozenset()
    schemas: Mapping[str, Any] = field(default_factory=dict)  # of the tools' parameters
    envelope: Envelope | None = None
    hidden: tuple[str, ...] = ()  # markers that are dropped wherever they have no meaning
    breaks_line_first: bool = False  # before its reasoning opens

    @property
    def markers(self) -> tuple[str, ...]:
        """Any of these may be a special token."""
        own = [marker for marker in self.thinking or () if marker]
        own += [tag for marker in own for tag in _TAG.findall(marker)]
        return *own, *(t for part in (self.calls, self.envelope) if part for t in part.tokens)


class ReplyParser:
    """One kind of piece passes through a second scanner, which finds the calls in it.

    That is the reasoning, since a model may call a tool and end its reply without closing the
    reasoning. Under an envelope that knows no calls, it is the answer.
    """

    def __init__(self, layout: ReplyLayout) -> None:
        self._layout = layout
        self._reply, self._inner = (Scanner(layout.tool_names, layout.schemas) for _ in range(2))
        self._calls_are_drafts = False  # the reasoning was closed, or the reply was cut off
        self._sieve = _Sieve(layout) if layout.hidden else None
        self._inner_kind: Kind | None = None
        self._parse_inner: Parse[None] | None = None
        if layout.envelope is None:
            self._inner_kind, self._parse_inner = "reasoning", self._split_reasoning()
        elif layout.calls and not layout.envelope.reads_calls:
            self._inner_kind, self._parse_inner = "text", layout.calls.parse(self._inner)
        envelope = layout.envelope
        self._parse_reply = envelope.parse(self._reply) if envelope else self._split_reply()

    def feed(self, text: str, is_last: bool, is_cut_off: bool = False) -> list[Piece]:
        """`is_cut_off` says that a limit or a stop string ended the reply, and not the model."""
        reply, inner, kind = self._reply, self._inner, self._inner_kind
        reply.text += text
        reply.is_closed, reply.is_cut_off = is_last, is_cut_off
        next(self._parse_reply, None)
        pieces, reply.pieces = reply.pieces, []
        if self._parse_inner:
            inner.text += "".join(piece.text for piece in pieces if piece.kind == kind)
            inner.is_closed |= is_last
            self._calls_are_drafts |= is_cut_off
            next(self._parse_inner, None)
            others = [piece for piece in pieces if piece.kind != kind]
            pieces = inner.pieces + others if kind == "reasoning" else others + inner.pieces
            inner.pieces = []
        return _joined(self._sieve.feed(pieces, is_last) if self._sieve else pieces)

    def _split_reply(self) -> Parse[None]:
        scanner, thinking, calls = self._reply, self._layout.thinking, self._layout.calls
        if thinking and (not thinking.opening or (yield from scanner.take(thinking.opening))):
            yield from scanner.skip_space()
            self._calls_are_drafts = yield from scanner.pass_until("reasoning", thinking.closing)
            self._inner.is_closed = True
            yield from scanner.take(thinking.closing)
            yield from scanner.skip_space()
        yield from calls.parse(scanner) if calls else scanner.pass_until("text")

    def _split_reasoning(self) -> Parse[None]:
        """Calls are held back, and are reasoning after all unless they end the reply."""
        scanner, calls = self._inner, self._layout.calls
        if calls is None:
            yield from scanner.pass_until("reasoning")
            return
        marker = calls.tokens[0]
        while (yield from scanner.pass_until("reasoning", marker)):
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


class _Sieve:
    """Drops the special tokens that are left in text. Those of reasoning open it anywhere."""

    def __init__(self, layout: ReplyLayout) -> None:
        opening, self._closing, _ = layout.thinking or Thinking("", "")
        self._opening = opening if opening.startswith(layout.hidden) and not layout.envelope else ""
        self._markers = (*layout.hidden, self._opening) if self._opening else layout.hidden
        self._held = Piece("text", "")
        self._is_reasoning = False

    def feed(self, pieces: list[Piece], is_last: bool) -> list[Piece]:
        passed = []
        for piece in pieces:
            if piece.kind != self._held.kind:
                passed += self._drained(is_whole=True)
            if piece.kind in ("text", "reasoning"):
                self._held = Piece(piece.kind, self._held.text + piece.text)
            else:
                passed.append(piece)
        return passed + self._drained(is_last)

    def _drained(self, is_whole: bool) -> list[Piece]:
        (kind, text), passed, start = self._held, [], 0
        while True:
            end, marker = first_marker(text, start, self._markers, is_whole)
            if end > start:
                passed.append(Piece("reasoning" if self._is_reasoning else kind, text[start:end]))
            if not marker:
                self._held = Piece(kind, text[end:])
                return passed
            if kind == "text" and marker in (self._opening, self._closing):
                self._is_reasoning = marker == self._opening
            start = end + len(marker)


def _joined(pieces: list[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for kind, group in itertools.groupby(pieces, lambda piece: piece.kind):
        run = list(group)
        joined += run if kind == "call" else [Piece(kind, "".join(text for _, text in run))]
    return joined


def _are_whole(calls: list[Piece]) -> bool:
    arguments = (text for kind, text in _joined(calls) if kind == "arguments")
    return all(parsed_object(text) is not None for text in arguments)
