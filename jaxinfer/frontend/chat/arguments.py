"""An object as a model writes it, turned into JSON as it arrives.

Valid JSON passes unchanged. Only slips with one possible meaning are mended: raw control
characters and unknown escapes in strings, trailing commas, and Python's quotes and constants.
"""

import json
import re
from string import ascii_letters

from jaxinfer.frontend.chat.reader import Parse, Reader, Write

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PLAIN = re.compile(r"""[^"'\\\x00-\x1f]+""")
# JSON's escapes, after the backslash. Half of a surrogate pair is no character, so it is none.
_ESCAPE = re.compile(
    r'["\\/bfnrt]|u(?i:(?!d[89a-f])[0-9a-f]{4})'
    r"|u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
)
_PYTHON_ESCAPE = re.compile(r"x(?i:[0-9a-f]{2})|U00(?i:(0[1-9a-f]|10)[0-9a-f]{4})")
_LONGEST_ESCAPE = len(r"ud83d\ude00")


def mended(text: str, is_python: bool = False) -> str:
    """The whole of an object's or a list's text as JSON, or "" if more text follows it."""
    reader, parts = Reader(), list[str]()
    reader.text, reader.is_closed = text, True
    next(read_object(reader, parts.append, is_python), None)
    return "" if text[reader.at :].strip() else "".join(parts)


def in_string(text: str) -> str:
    """As it is written inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_object(reader: Reader, write: Write, is_python: bool = False) -> Parse[None]:
    """From an opening brace or bracket to the one that closes it, or to the end of the text.

    `is_python` adds the escapes that only Python has.
    """
    opening, closing = "[]" if (yield from reader.skip_space()) == "[" else "{}"
    depth = 0
    while character := (yield from reader.peek()):
        start = reader.at
        reader.at += 1
        if character in "\"'":
            yield from read_string(reader, character, write, is_python)
        elif character == ",":
            is_trailing = (yield from reader.skip_space()) in ("}", "]")
            write(reader.text[start + is_trailing : reader.at])
        elif character in ascii_letters:
            while (letter := (yield from reader.peek())) and letter in ascii_letters:
                reader.at += 1
            word = reader.text[start : reader.at]
            write(_CONSTANTS.get(word, word))
        else:
            write(character)
            depth += (character == opening) - (character == closing)
        if not depth:
            return


def read_string(reader: Reader, quote: str, write: Write, is_python: bool = False) -> Parse[None]:
    """After its opening quote."""
    write('"')
    while character := (yield from reader.peek()):
        if plain := _PLAIN.match(reader.text, reader.at):
            reader.at = plain.end()
            write(plain[0])
            continue
        reader.at += 1
        if character == quote:
            return write('"')
        if character == "\\":
            write((yield from read_escape(reader, quote, is_python)))
        else:
            write(json.dumps(character)[1:-1])


def read_escape(reader: Reader, quote: str, is_python: bool) -> Parse[str]:
    """After a backslash. If it begins no escape, it stands for itself."""
    character = yield from reader.peek()
    if character == "'" and (is_python or quote == "'"):
        reader.at += 1
        return character
    if is_python and character in ("x", "U"):
        yield from reader.wait_for(len("x00" if character == "x" else "U0010ffff"))
        if escape := _PYTHON_ESCAPE.match(reader.text, reader.at):
            reader.at = escape.end()
            return in_string(chr(int(escape[0][1:], 16)))
    if character == "u":
        yield from reader.wait_for(_LONGEST_ESCAPE)
    if escape := _ESCAPE.match(reader.text, reader.at):
        reader.at = escape.end()
        return "\\" + escape[0]
    return "\\\\"
