"""Llama 3: bare JSON objects, at the start of the answer or after a tag."""

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.scanner import Scanner

TAG = "<|python_tag|>"


def _parse(scanner: Scanner) -> Parse[None]:
    start = scanner.at
    if (yield from scanner.skip_space()) == "{" and (yield from scanner.call_objects()):
        yield from scanner.skip_space()
    else:
        scanner.at = start
    yield from scanner.calls_among_text(TAG, Scanner.call_objects)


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
    parse_calls=Scanner.call_objects,
)
