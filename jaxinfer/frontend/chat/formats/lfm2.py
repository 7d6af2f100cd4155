"""LFM2: a Python list of calls with keyword arguments, between two tokens."""

import json
from dataclasses import replace
from functools import partial

from jaxinfer.frontend.chat.arguments import in_string, read_escape, read_object
from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse, Write
from jaxinfer.frontend.chat.scanner import Scanner
from jaxinfer.frontend.chat.value_types import Parameters, ValueType
from jaxinfer.frontend.grammar.notation import Notation

OPEN, CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"


def _calls(scanner: Scanner, has_escapes: bool) -> Parse[bool]:
    start = scanner.at
    if not (found := (yield from scanner.call_objects())):  # a system prompt can ask for JSON
        scanner.at = start
        yield from scanner.take("[")
        while (yield from _call(scanner, has_escapes)):
            found = True
            yield from scanner.take(",")
        yield from scanner.take("]")
    if found:
        yield from scanner.take(CLOSE)
    return found


def _call(scanner: Scanner, has_escapes: bool) -> Parse[bool]:
    start, name = scanner.at, (yield from scanner.name())
    if name not in scanner.tool_names or not (yield from scanner.take("(")):
        scanner.at = start
        return False
    scanner.emit("call", name)
    write, parameters, comma = scanner.write_arguments, Parameters(scanner.schemas.get(name)), ""
    write("{")
    while key := (yield from _keyword(scanner, parameters)):
        write(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        first, parts = (yield from scanner.skip_space()), list[str]()
        if first in ("[", "{"):
            yield from read_object(scanner, write, is_python=True)
        elif first not in ("'", '"'):
            if (yield from scanner.until((",", ")", CLOSE), parts.append)):
                write(ValueType().read("".join(parts).strip()))
        elif "string" in (value_type := parameters.type_of(key)).kinds:
            yield from _string(scanner, parameters, has_escapes, write)
        elif (yield from _string(scanner, parameters, has_escapes, parts.append)):
            write(value_type.read(json.loads("".join(parts))))
        yield from scanner.take(",")
        comma = ", "
    if (yield from scanner.take(")")):
        write("}")
    return True


def _keyword(scanner: Scanner, parameters: Parameters) -> Parse[str]:
    """With its equals sign. If there is none, nothing is consumed."""
    start = scanner.at
    yield from scanner.skip_space()
    key = (yield from scanner.word("=,()'\"\n")).strip()
    if key and (" " not in key or key in parameters.keys) and (yield from scanner.take("=")):
        return key
    scanner.at = start
    return ""


def _string(
    scanner: Scanner, parameters: Parameters, has_escapes: bool, write: Write
) -> Parse[bool]:
    """A quote is part of the string, unless what follows it continues the call."""
    quote = scanner.text[scanner.at]
    markers = (quote, "\\") if has_escapes else (quote,)
    scanner.at += 1
    write('"')
    while marker := (yield from scanner.until(markers, lambda text: write(in_string(text)))):
        scanner.at = after = scanner.at + 1
        if marker != quote:
            write((yield from read_escape(scanner, quote, is_python=True)))
            continue
        is_ended = yield from _continues(scanner, parameters)
        scanner.at = after
        write('"' if is_ended else in_string(quote))
        if is_ended:
            return True
    return False


def _continues(scanner: Scanner, parameters: Parameters) -> Parse[bool]:
    if (yield from scanner.take(",")) and (yield from _keyword(scanner, parameters)):
        return True
    if not (yield from scanner.take(")")):
        return False
    if (yield from scanner.take(",")) and (yield from scanner.name()):
        return (yield from scanner.take("("))
    is_list_closed = yield from scanner.take("]")
    if (yield from scanner.skip_space()):
        return (yield from scanner.sees(CLOSE))
    return is_list_closed or not scanner.is_cut_off


def _lfm2(has_escapes: bool) -> CallFormat:
    calls = partial(_calls, has_escapes=has_escapes)
    return CallFormat(
        name="lfm2",
        parse=lambda scanner: scanner.calls_among_text(OPEN, calls),
        marker=OPEN,
        opener="[",
        head="%s(",
        tail=")",
        separator=", ",
        closer=f"]{CLOSE}",
        tokens=(OPEN, CLOSE),
        parse_calls=calls,
        notation=Notation("", "=", "", ", ", "python" if has_escapes else "unescaped"),
    )


LFM2 = replace(_lfm2(has_escapes=True), signs=("List of tools: ",))
LFM2_UNESCAPED = replace(_lfm2(has_escapes=False), tell="x\\y")
