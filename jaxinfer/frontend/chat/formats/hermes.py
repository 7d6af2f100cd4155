"""Hermes and Qwen: each call is a JSON object between tags."""

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.scanner import Parse, Scanner

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def _call(scanner: Scanner) -> Parse[bool]:
    if found := (yield from scanner.call_object()):
        yield from scanner.take(CLOSE)
    return found


HERMES = CallFormat(
    name="hermes",
    parse=lambda scanner: scanner.calls_among_text(OPEN, _call),
    marker=OPEN,
    opener="\n",
    head='{"name": "%s", "arguments": ',
    tail="}",
    separator=f"\n{CLOSE}\n{OPEN}\n",
    closer=f"\n{CLOSE}",
    tokens=(OPEN, CLOSE),
)
