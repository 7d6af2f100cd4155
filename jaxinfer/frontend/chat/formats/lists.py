"""Granite 3 and Nemotron Nano 2: a JSON list of calls, after a marker."""

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse
from jaxinfer.frontend.chat.scanner import Scanner


def _listed(name: str, marker: str, closing: str) -> CallFormat:
    def calls(scanner: Scanner) -> Parse[bool]:
        if found := (yield from scanner.call_objects()):
            yield from scanner.take(closing)
        return found

    return CallFormat(
        name=name,
        parse=lambda scanner: scanner.calls_among_text(marker, calls),
        marker=marker,
        opener="[",
        head='{"name": "%s", "arguments": ',
        tail="}",
        separator=", ",
        closer=f"]{closing}",
        tokens=(marker, closing) if closing else (marker,),
        parse_calls=calls,
        signs=(marker,),
    )


GRANITE = _listed("granite", "<|tool_call|>", "")
NEMOTRON_JSON = _listed("nemotron_json", "<TOOLCALL>", "</TOOLCALL>")
