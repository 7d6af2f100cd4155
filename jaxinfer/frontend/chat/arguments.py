"""An object as a model writes it, turned into JSON as it arrives.

Valid JSON passes unchanged. Only slips with one possible meaning are mended: raw control
characters and unknown escapes in strings, trailing commas, and Python's quotes and constants.
"""

import json
import re
from collections.abc import Callable
from string import ascii_letters

from jaxinfer.frontend.chat.reader import Parse, Reader

Write = Callable[[str], None]

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PLAIN = re.compile(r"""[^"'\\\x00-\x1f]+""")
# JSON's escapes, after the backslash. Half of a surrogate pair is no character, so it is none.
_ESCAPE = re.compile(
    r'["\\/bfnrt]|u(?i:(?!d[89a-f])[0-9a-f]{4})'
    r"|u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
)
_LONGEST_ESCAPE = len(r"ud83d\ude00")


def read_object(reader: Reader, write: Write) -> Parse[None]:
    """From an opening brace to the one that closes it, or to the end of the text."""
    yield from reader.skip_space()
    depth = 0
    while character := (yield from reader.peek()):
        start = reader.at
        reader.at += 1
        if character in "\"'":
            yield from _string(reader, character, write)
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
            depth += (character == "{") - (character == "}")
        if not depth:
            return


def _string(reader: Reader, quote: str, write: Write) -> Parse[None]:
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
            write((yield from _escape(reader, quote)))
        else:
            write(json.dumps(character)[1:-1])


def _escape(reader: Reader, quote: str) -> Parse[str]:
    """After a backslash. If it begins no escape, it stands for itself."""
    character = yield from reader.peek()
    if character == quote == "'":
        reader.at += 1
        return character
    if character == "u":
        yield from reader.wait_for(_LONGEST_ESCAPE)
    if escape := _ESCAPE.match(reader.text, reader.at):
        reader.at = escape.end()
        return "\\" + escape[0]
    return "\\\\"
