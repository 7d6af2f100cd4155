"""Mistral: after a token, a JSON list of calls or, in newer models, a name and its arguments."""

from dataclasses import replace

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.scanner import Parse, Scanner

CALLS, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _calls(scanner: Scanner) -> Parse[bool]:
    if not (yield from scanner.take("[")):
        name = yield from scanner.word("[{\n")
        if (yield from scanner.take(CALL_ID)):
            yield from scanner.word("[{\n")
        yield from scanner.take(ARGUMENTS)
        return (yield from scanner.call(name.strip()))
    found = False
    while (yield from scanner.call_object()):
        found = True
        yield from scanner.take(",")
    yield from scanner.take("]")
    return found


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
)
MISTRAL_NAMED = replace(
    MISTRAL, opener="", head=f"%s{ARGUMENTS}", tail="", separator=CALLS, closer=""
)
