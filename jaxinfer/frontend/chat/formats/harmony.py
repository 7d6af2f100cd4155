"""gpt-oss: a reply is a series of messages, whose headers name a channel and any recipient."""

import re
from functools import partial

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.parser import Envelope, Thinking
from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.scanner import Kind, Scanner

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
TOKENS = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN
ASSISTANT = f"{START}assistant"
ANALYSIS = Thinking(f"{CHANNEL}analysis{MESSAGE}", END + ASSISTANT, MESSAGE)

_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_HEADER = re.compile(r"(?:\s*(?:<\|\w+\|>\w*|to=[^\s<]*))*\s*")


def envelope(prompt: str, has_reasoning: bool, reads_calls: bool) -> Envelope:
    """Without `has_reasoning`, the analysis is part of the answer."""
    analysis: Kind = "reasoning" if has_reasoning else "text"
    first = analysis if prompt.endswith(ANALYSIS.opening) else "text"
    is_in_answer = first == "text" and not prompt.endswith(ASSISTANT)
    return Envelope(
        partial(_messages, analysis=analysis, first=first),
        TOKENS,
        reads_calls,
        answer_opening="" if is_in_answer else f"{CHANNEL}final{MESSAGE}",
        preamble=None if is_in_answer else (f"{CHANNEL}commentary{MESSAGE}", ANALYSIS.closing),
    )


def _messages(scanner: Scanner, analysis: Kind = "reasoning", first: Kind = "text") -> Parse[None]:
    """`first` is the kind of any text that comes before a header."""
    kind, last = first, None
    while True:
        if (yield from scanner.sees(START, CHANNEL, "to=")):
            parts: list[str] = []
            is_whole = yield from scanner.until((MESSAGE,), parts.append)
            header = "".join(parts)
            if not is_whole:  # the model forgot the token, or the reply ends in a header
                scanner.emit("text", "" if scanner.is_cut_off else _HEADER.sub("", header, count=1))
                return
            scanner.at += len(MESSAGE)
            kind = analysis if f"{CHANNEL}analysis" in header else "text"
            recipient = _RECIPIENT.search(header)
            if recipient and (yield from scanner.call(recipient[1])):
                kind, last = "text", None
                yield from scanner.skip_space()
        ends = END, CALL, RETURN, START, CHANNEL
        if (yield from scanner.peek()) and not (yield from scanner.sees(*ends)):
            scanner.emit(kind, "\n" if kind == last else "")
            last = kind
        marker = yield from scanner.until(ends, partial(scanner.emit, kind))
        if not marker:
            return
        scanner.at += 0 if marker in (START, CHANNEL) else len(marker)
        kind = "text"


HARMONY = CallFormat(
    name="openai",
    parse=_messages,
    marker="",
    opener="",
    head=f" to=functions.%s{CHANNEL}commentary json{MESSAGE}",
    tail="",
    separator=CALL + ASSISTANT,
    closer="",
    tokens=TOKENS,
    parse_calls=Scanner.call_objects,
    other_heads=(
        f"{CHANNEL}commentary to=functions.%s {CONSTRAIN}json{MESSAGE}",
        f"{CHANNEL}commentary to=functions.%s json{MESSAGE}",
        f" to=functions.%s{CHANNEL}commentary {CONSTRAIN}json{MESSAGE}",
    ),
    is_single=True,
    ends=(CALL, RETURN),
)
