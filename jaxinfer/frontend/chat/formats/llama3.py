"""Llama 3: bare JSON objects, at the start of the answer or after a tag."""

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.scanner import Parse, Scanner

TAG = "<|python_tag|>"


def _calls(scanner: Scanner) -> Parse[bool]:
    found = False
    while (yield from scanner.call_object()):
        found = True
        _ = (yield from scanner.take(";")) or (yield from scanner.take(","))
    return found


def _parse(scanner: Scanner) -> Parse[None]:
    if (yield from _calls(scanner)):
        yield from scanner.skip_space()
    yield from scanner.calls_among_text(TAG, _calls)


LLAMA3 = CallFormat(
    name="llama3_json",
    parse=_parse,
    marker="",
    opener="",
    head='{"name": "%s", "parameters": ',
    tail="}",
    separator="; ",
    closer="",
    tokens=(TAG,),
)
