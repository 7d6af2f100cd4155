"""The input file, as a source for Grain."""

import codecs
import itertools
import json
import os
import re
import string
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from jaxinfer.errors import StartupError
from jaxinfer_convert.files import open_text

# Undecodable bytes become a lone surrogate, so that only their own line fails, as invalid JSON.
codecs.register_error("jaxinfer-invalid", lambda error: ("\ud800", error.end))

MAX_DOCUMENT_CHARACTERS = 1 << 30  # it is read whole, unlike a file of lines
_NEXT_VALUE = re.compile(r"[^\s\ufeff,]")


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    data: bytes  # UTF-8


class Lines:
    """The requests, by index, each with its first line. They are kept in a temporary file."""

    def __init__(self, path: Path) -> None:
        self._numbers, self._offsets = array("q"), array("q", [0])
        try:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            with open_text(path, errors="jaxinfer-invalid") as file:
                for number, text in _requests(file, path):
                    data = text.encode(errors="surrogatepass")
                    self._numbers.append(number)
                    self._offsets.append(self._offsets[-1] + self._copy.write(data))
            self._copy.flush()
        except OSError as error:
            raise StartupError(
                f"{path} cannot be read ({error.strerror}). Check -i, and that TMPDIR has room "
                "for a copy."
            ) from None

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Line:
        start, end = self._offsets[index], self._offsets[index + 1]
        return Line(self._numbers[index], os.pread(self._copy.fileno(), end - start, start))


def _requests(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    # Files that were concatenated can have a byte-order mark on any line.
    stripped = (line.removeprefix("\ufeff").strip(string.whitespace) for line in file)
    lines = ((number, line) for number, line in enumerate(stripped, 1) if line)
    for number, first in itertools.islice(lines, 1):
        if first.startswith("[") or first == "{":
            text = f"{first}\n{file.read(MAX_DOCUMENT_CHARACTERS)}"
            if file.read(1):
                raise StartupError(
                    f"{path} is a JSON document of over {MAX_DOCUMENT_CHARACTERS} characters. "
                    "Write one request on each line, as `jq -c '.[]'` does."
                )
            yield from _values(text, number, path)
        else:
            yield number, first
    yield from lines


def _values(text: str, first_line: int, path: Path) -> Iterator[tuple[int, str]]:
    """The requests of a JSON array, or of indented objects that follow one another."""
    decoder, number, counted, at, in_array = json.JSONDecoder(), first_line, 0, 0, False
    try:
        while (found := _NEXT_VALUE.search(text, at)) or in_array:
            at = found.start() if found else len(text)
            if text.startswith("]" if in_array else "[", at):
                at, in_array = at + 1, not in_array
                continue
            number, counted = number + text.count("\n", counted, at), at
            _, at = decoder.raw_decode(text, at)
            yield number, text[counted:at]
    except json.JSONDecodeError as error:
        raise StartupError(
            f"{path} is a JSON document that is cut off or broken at line "
            f"{first_line + error.lineno - 1}: {error.msg}. Mend it, or write one request on each "
            "line."
        ) from None
    except (RecursionError, ValueError):
        raise StartupError(
            f"The request at line {number} of {path} is nested too deep or has too long a number. "
            "Mend it."
        ) from None
