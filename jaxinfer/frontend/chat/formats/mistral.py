"""Mistral: after a token, a JSON list of calls or, in newer models, a name and its arguments."""

from dataclasses import replace

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.scanner import Scanner

CALLS, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _calls(scanner: Scanner) -> Parse[bool]:
    if (yield from scanner.skip_space()) in ("[", "{"):
        return (yield from scanner.call_objects())
    name = yield from scanner.word("[{\n")
    if (yield from scanner.take(CALL_ID)):
        yield from scanner.word("[{\n")
    yield from scanner.take(ARGUMENTS)
    return (yield from scanner.call(name.strip()))


MISTRAL = CallFormat(
    name="mistral",
    parse=lambda scanner: scanner.calls_among_text(CALLS, _calls),
    marker=CALLS,
    opener=" [",
    head='{"name": "%s", "arguments": ',
    tail="}",
    separator=", ",
    closer="]",
    tokens=(CALLS, CALL_ID, ARGUMENTS),
    parse_calls=_calls,
)
MISTRAL_NAMED = replace(
    MISTRAL, opener="", head=f"%s{ARGUMENTS}", tail="", separator=CALLS, closer=""
)
