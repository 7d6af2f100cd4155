"""Gemma 4: an object with bare keys, whose strings stand unescaped between two tokens."""

import json

from jaxinfer.frontend.chat.arguments import in_string, read_string
from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.reader import Parse, Write
from jaxinfer.frontend.chat.scanner import Scanner
from jaxinfer.frontend.chat.value_types import Parameters, ValueType
from jaxinfer.frontend.grammar.notation import GEMMA, GEMMA_QUOTE

OPEN, CLOSE = "<|tool_call>", "<tool_call|>"


def _call(scanner: Scanner) -> Parse[bool]:
    name = (yield from scanner.name()) if (yield from scanner.take("call:")) else ""
    if name not in scanner.tool_names or not (yield from scanner.take("{")):
        return False
    scanner.emit("call", name)
    yield from _object(scanner, Parameters(scanner.schemas.get(name)))
    yield from scanner.take(CLOSE)
    return True


def _object(scanner: Scanner, parameters: Parameters) -> Parse[None]:
    """After its opening brace."""
    write, brackets, comma = scanner.write_arguments, ["{"], ""
    key: str | None = None  # of the value that is next, in an object
    write("{")
    while brackets and (character := (yield from scanner.skip_space())):
        if character == ",":
            scanner.at, comma, key = scanner.at + 1, ", ", None
            continue
        if character in "}]":
            scanner.at += 1
            brackets.pop()
            write(character)
        elif character == "<" and (yield from scanner.sees(CLOSE)):
            return
        elif brackets[-1] == "{" and key is None:
            key = yield from _key(scanner)
            write(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        elif character in "{[":
            scanner.at, key = scanner.at + 1, None
            brackets.append(character)
            write(comma + character)
        else:
            write(comma)
            is_argument = len(brackets) == 1 and key is not None
            yield from _scalar(
                scanner, parameters.type_of(key or "") if is_argument else ValueType()
            )
        comma = ""


def _key(scanner: Scanner) -> Parse[str]:
    parts: list[str] = []
    for quote in (GEMMA_QUOTE, '"'):
        if (yield from scanner.take(quote)):
            yield from scanner.until((quote,), parts.append)
            yield from scanner.take_tags(f"{quote} :")
            return "".join(parts)
    start = scanner.at
    yield from scanner.until((":", CLOSE), parts.append)
    if not (yield from scanner.take(":")):
        return "".join(parts)
    # The key holds a colon itself if a later one is followed by a value.
    end = scanner.at
    more, _, value = (yield from scanner.word(",{}[]<\"'")).rpartition(":")
    if more and (not value or not ValueType().read(value).startswith('"')):
        end += len(more) + 1
    scanner.at = end
    return scanner.text[start : end - 1].strip()


def _scalar(scanner: Scanner, value_type: ValueType) -> Parse[None]:
    write, parts = scanner.write_arguments, list[str]()
    if (yield from scanner.take(GEMMA_QUOTE)):
        if "string" in value_type.kinds:
            yield from _string(scanner, write)
        elif (yield from scanner.until((GEMMA_QUOTE,), parts.append)):
            write(value_type.read("".join(parts)))
        yield from scanner.take(GEMMA_QUOTE)
    elif (quote := (yield from scanner.peek())) in "\"'":
        scanner.at += 1
        yield from read_string(scanner, quote, write)
    elif (yield from scanner.until((",", "}", "]", CLOSE), parts.append)):
        write(ValueType().read("".join(parts).strip()))


def _string(scanner: Scanner, write: Write) -> Parse[None]:
    write('"')
    if (yield from scanner.until((GEMMA_QUOTE,), lambda text: write(in_string(text)))):
        write('"')


GEMMA4 = CallFormat(
    name="gemma4",
    parse=lambda scanner: scanner.calls_among_text(OPEN, _call),
    marker=OPEN,
    opener="",
    head="call:%s{",
    tail="}",
    separator=CLOSE + OPEN,
    closer=CLOSE,
    tokens=(OPEN, CLOSE, GEMMA_QUOTE),
    parse_calls=_call,
    notation=GEMMA,
    ends=("<|tool_response>", "<turn|>"),
)
