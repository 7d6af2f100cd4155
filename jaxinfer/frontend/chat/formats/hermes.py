"""Hermes and Qwen: each call is a JSON object between tags."""

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.scanner import Scanner

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def _calls(scanner: Scanner) -> Parse[bool]:
    if is_fenced := (yield from scanner.take("```")):
        yield from scanner.take("json")
    if found := (yield from scanner.call_objects()):
        if is_fenced:
            yield from scanner.take("```")
        yield from scanner.take(CLOSE)
    return found


HERMES = CallFormat(
    name="hermes",
    parse=lambda scanner: scanner.calls_among_text(OPEN, _calls),
    marker=OPEN,
    opener="\n",
    head='{"name": "%s", "arguments": ',
    tail="}",
    separator=f"\n{CLOSE}\n{OPEN}\n",
    closer=f"\n{CLOSE}",
    tokens=(OPEN, CLOSE),
    parse_calls=_calls,
    aliases=("granite4",),
    signs=("<args-json-object>",),
)
